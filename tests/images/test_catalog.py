"""Names, ids and their lifetimes."""

import hashlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from images.making import tool, zeish_image

from zeish_kernel.errors import ImageError
from zeish_kernel.images import catalog
from zeish_kernel.images.build import builder
from zeish_kernel.images.scratch import scratch


def add(home, content, name=None, python="/bin/python"):
    file = home.folder("incoming") / "file"
    file.write_bytes(b"hsqs" + content)
    return catalog.adopt(home, file, python=python, env={"A": "1"}, workdir="/w", user="7", name=name)


def test_an_adopted_image_is_found_by_name_and_id(empty_home):
    image = add(empty_home, b"one", "mine")
    assert image.id == hashlib.sha256(b"hsqsone").hexdigest()
    assert image.root.stat().st_mode & 0o777 == 0o400
    assert catalog.find(empty_home, "mine") == catalog.by_id(empty_home, image.id) == image
    assert not any(empty_home.folder("incoming").iterdir())


def test_a_replaced_image_stays_until_nothing_needs_it(empty_home):
    old, new = add(empty_home, b"old", "mine"), add(empty_home, b"new", "mine")
    assert catalog.collect(empty_home, {old.id}) == 0
    assert catalog.by_id(empty_home, old.id) == old
    assert catalog.collect(empty_home, set()) >= len(b"hsqsold")
    assert catalog.listing(empty_home) == [new]
    with pytest.raises(ImageError, match="is not in"):
        catalog.by_id(empty_home, old.id)


def test_adopting_the_same_file_again_changes_nothing(empty_home):
    image = add(empty_home, b"one", "mine")
    add(empty_home, b"one", python="/other")
    assert catalog.by_id(empty_home, image.id) == catalog.find(empty_home, "mine") == image


@pytest.mark.parametrize(("name", "why"), [("absent", "zeish image build absent"), ("../x", "can't name")])
def test_a_bad_name_gets_a_cure(empty_home, name, why):
    with pytest.raises(ImageError, match=why):
        builder.ensure(empty_home, name)


def test_a_record_of_another_format_is_refused(empty_home):
    add(empty_home, b"one", "mine")
    (empty_home.path / "images/names/mine.json").write_text('{"format": 99}')
    with pytest.raises(ImageError, match="another version"):
        catalog.find(empty_home, "mine")


def test_callers_at_once_build_once(empty_home, monkeypatch):
    builds = []

    def build(home, name, recipe, progress):
        builds.append(name)
        time.sleep(0.2)
        return add(home, b"built", name)

    monkeypatch.setattr(builder, "build", build)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda _: builder.ensure(empty_home, "default"), range(4)))
    assert builds == ["default"]
    assert images == [images[0]] * 4


def test_only_a_dead_builds_folder_is_swept(empty_home):
    dead = empty_home.folder("images", "scratch", "dead", "read-only")
    (dead / "file").touch()
    dead.chmod(0o500)
    with scratch(empty_home) as live:
        catalog.collect(empty_home, set())
        assert live.exists()
        assert not dead.parent.exists()
    assert not live.exists()


def test_finding_an_image_imports_nothing_heavy(empty_home):
    add(empty_home, b"one", "default")
    script = (
        "import sys; from zeish_kernel.base.home import Home; from zeish_kernel.machine import choice;"
        "choice.find_image(Home(), 'default', print); print(*sys.modules)"
    )
    loaded = set(tool(sys.executable, "-c", script).split())
    assert "zeish_kernel.images.catalog" in loaded
    assert not loaded & {"httpx", "debian", "tarfile", "zstandard", "zeish_kernel.images.build"}


def test_ls_and_rm(empty_home, capsys):
    image = add(empty_home, b"one", "mine")
    zeish_image("ls", "--json")
    (listed,) = json.loads(capsys.readouterr().out)
    assert (listed["name"], listed["id"], listed["bytes"]) == ("mine", image.id, 7)
    zeish_image("ls")
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["mine", image.id[:12]]

    zeish_image("rm", "mine")
    assert catalog.listing(empty_home) == []
    assert image.root.exists()
    with pytest.raises(ImageError, match="no image named 'mine'"):
        zeish_image("rm", "mine")
