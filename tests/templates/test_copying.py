"""Where COPY puts the files of an upload."""

import io
import os
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from images.making import entry

from zeish_guest.copying import Copy, Pieces

FOLDER = entry("src"), entry("src/a.py", b"a"), entry("src/sub"), entry("src/sub/b.py", b"b")


def copy(source, target, *entries, mode=None, form="w:gz", piece=100):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=form) as tar:
        for info, content in entries:
            tar.addfile(info, io.BytesIO(content or b""))
    whole = packed.getbuffer()
    pieces = (whole[at : at + piece] for at in range(0, len(whole), piece))
    Copy(source, str(target), (os.getuid(), os.getgid()), mode).unpack(Pieces(pieces))


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("source", "target", "entries", "expected"),
    [
        ("src", "app", FOLDER, ["app/a.py", "app/sub/b.py"]),
        ("./src/", "app/", FOLDER, ["app/a.py", "app/sub/b.py"]),
        (".", "app", (entry("."), *FOLDER), ["app/src/a.py", "app/src/sub/b.py"]),
        ("src/**/*.py", "app", FOLDER[1::2], ["app/a.py", "app/sub/b.py"]),
        ("src/a.py", "deep/new.py", FOLDER[1:2], ["deep/new.py"]),
        ("src/a.py", "deep/", FOLDER[1:2], ["deep/a.py"]),
        ("src/a.py", ".", FOLDER[1:2], ["a.py"]),
        (r"\[id\]", "app", (entry("[id]/page", b""),), ["app/page"]),
        (".", "app", (entry("../out", b""), entry("in", b"")), ["app/in"]),
    ],
)
def test_places(tmp_path, source, target, entries, expected):
    copy(source, f"{tmp_path}/{target}", *entries)
    assert files(tmp_path) == expected


def test_a_folder_is_merged_and_a_link_to_a_file_is_replaced(tmp_path):
    (real := tmp_path / "real").mkdir(mode=0o711)
    (tmp_path / "sub").symlink_to("real")
    (real / "old").write_text("old")
    (tmp_path / "a.py").symlink_to("real/old")
    links = entry("src/soft", link="nowhere"), entry("src/hard", hard="src/a.py")
    copy("src", tmp_path, *FOLDER, *links, mode=0o750)
    assert [(real / "old").read_text(), (real / "b.py").read_text()] == ["old", "b"]
    assert [path.stat().st_mode & 0o777 for path in (real, tmp_path / "a.py")] == [0o711, 0o750]
    assert os.readlink(tmp_path / "soft") == "nowhere" and (tmp_path / "hard").samefile(tmp_path / "a.py")


def test_an_upload_without_the_source_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="nothing that 'other' names"):
        copy("other", tmp_path, *FOLDER)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.binary(max_size=3000), st.integers(1, 5000), st.sampled_from(["w", "w:gz"]))
def test_content_arrives_however_it_was_cut(tmp_path_factory, content, piece, form):
    target = tmp_path_factory.mktemp("copy") / "file"
    copy("file", target, entry("file", content, mode=0o751, mtime=1234), form=form, piece=piece)
    assert (target.read_bytes(), target.stat().st_mode & 0o777, target.stat().st_mtime) == (
        content,
        0o751,
        1234,
    )
