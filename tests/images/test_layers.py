"""Stacking layers, and carrying the result through folders and squashfs."""

import os
import stat
import subprocess

import pytest
from images.making import entry, layer, layout, tool

from zeish_kernel.errors import ImageError
from zeish_kernel.images import folders, squashfs
from zeish_kernel.images.tree import Tree


def stack(tmp_path, *layers):
    tree = Tree()
    for number, entries in enumerate(layers):
        tree.apply(layer(tmp_path / f"{number}.tar", *entries))
    return tree


def test_a_layer_of_zero_bytes_changes_nothing(tmp_path):
    tree = stack(tmp_path, [entry("kept", b"1")])
    (tmp_path / "empty.tar").touch()
    tree.apply(tmp_path / "empty.tar")
    assert tree.read("kept") == b"1"


def described(tree):
    return {
        path: (
            node.kind,
            node.mode,
            node.uid,
            node.gid,
            node.mtime,
            node.target,
            node.content and tree.read(path),
        )
        for path, node in tree.walk()
    }


def test_stacking_agrees_with_umoci(tmp_path):
    lower = [
        *(entry(name) for name in ("usr", "usr/lib", "gone", "opaque", "was-folder")),
        *(
            entry(name, b"old")
            for name in ("gone/a", "opaque/a", "was-folder/a", "was-file", "usr/kept", "both")
        ),
        entry("lib", link="usr/lib"),
        entry("twin", hard="usr/kept"),
    ]
    upper = [
        entry(".wh.gone", b""),
        entry("opaque/new", b"before the marker"),
        entry("opaque/.wh..wh..opq", b""),
        entry(".wh.both", b""),
        entry("both", b"new"),
        entry("was-folder", b"file"),
        entry("was-file"),
        entry("lib/through-link", b"x"),
        entry("usr/kept", b"new"),
    ]
    folders.write(stack(tmp_path, lower, upper), tmp_path / "ours")
    made = layout(tmp_path / "layout", tmp_path / "0.tar", tmp_path / "1.tar")
    tool("umoci", "raw", "unpack", "--rootless", "--image", f"{made}:v1", tmp_path / "theirs")

    tool("diff", "-r", "--no-dereference", tmp_path / "ours", tmp_path / "theirs")
    assert os.listdir(tmp_path / "ours/opaque") == ["new"]
    assert (tmp_path / "ours/twin").read_bytes() == b"old"


def test_links_in_a_layer_stay_inside_the_tree(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").write_text("mine")
    links = [entry("absolute", link=str(outside)), entry("relative", link="../outside")]
    writes = [
        entry("absolute/a", b"1"),
        entry("relative/precious", b"2"),
        entry("absolute/.wh.precious", b""),
    ]
    folders.write(stack(tmp_path, links, writes), tmp_path / "root")

    assert {file.name: file.read_text() for file in outside.iterdir()} == {"precious": "mine"}
    assert (tmp_path / "root/outside/precious").read_bytes() == b"2"
    assert (tmp_path / "root" / outside.relative_to("/") / "a").read_bytes() == b"1"


@pytest.mark.parametrize(
    ("entries", "why"),
    [
        ([entry("a/../../escape", b"")], "points outside"),
        ([entry("copy", hard=__file__)], "no file in it"),
        ([entry("loop", link="loop"), entry("loop/a", b"")], "no folder"),
        ([entry("file", b""), entry("file/a", b"")], "no folder"),
    ],
)
def test_a_bad_layer_is_refused(tmp_path, entries, why):
    with pytest.raises(ImageError, match=why):
        stack(tmp_path, entries)


def test_a_sparse_file_is_read_whole(tmp_path):
    with (tmp_path / "holed").open("wb") as file:
        file.seek(1 << 20)
        file.write(b"end")
    tool("tar", "--sparse", "-cf", "layer.tar", "holed", cwd=tmp_path)
    tree = Tree()
    tree.apply(tmp_path / "layer.tar")
    assert tree.read("holed") == bytes(1 << 20) + b"end"


AWKWARD = [
    entry("home", mtime=5),
    entry("home/ada", uid=1000, gid=100, mode=0o500, mtime=6),
    entry("home/ada/a b\\c\n#é", b"odd name", uid=1000, gid=100, mtime=1700000000.9),
    entry("home/ada/" + "long" * 50, b"x" * 300_000, mtime=7),
    entry("secret", b"unreadable", mode=0, gid=42, mtime=8),
    entry("su", b"setuid", mode=0o4755, mtime=9),
    entry("su again", hard="su"),
    entry("empty", b"", mtime=10),
    entry("link", link="home/a b\\", mode=0o777, mtime=11),
]


def test_squashfs_keeps_owners_modes_times_and_hard_links(tmp_path):
    tree = stack(tmp_path, AWKWARD)
    squashfs.write(tree, tmp_path / "image")
    again = squashfs.read(tmp_path / "image", tmp_path)

    assert described(again) == described(tree)
    assert again.get("su") is again.get("su again")
    assert (tmp_path / "image").stat().st_size % 4096 == 0
    listing = subprocess.check_output(["unsquashfs", "-lln", tmp_path / "image"], text=True)
    assert "drwxr-xr-x 0/0" in next(line for line in listing.splitlines() if line.endswith("squashfs-root"))


def test_a_folder_gives_back_what_was_written(tmp_path):
    tree, owners = stack(tmp_path, AWKWARD), {}
    folders.write(tree, tmp_path / "root", owners)
    listing = folders.listing(tmp_path / "root", owners)
    with folders.read(tmp_path / "root", sorted(listing), owners) as again:
        assert described(again) == described(tree)
    assert listing["su"][0] == listing["su again"][0]
    assert stat.S_IMODE((tmp_path / "root/home/ada").stat().st_mode) == 0o500
