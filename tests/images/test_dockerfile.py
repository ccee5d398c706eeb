"""Dockerfiles on a base with only busybox, so that a build takes a moment."""

import gzip
import hashlib
import os
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from images.making import entry, layer, serving

from zeish_kernel.errors import ImageError
from zeish_kernel.images import step_cache
from zeish_kernel.images.build import env_setup
from zeish_kernel.images.dockerfile import reading, stages
from zeish_kernel.images.dockerfile.copying import changed_mode
from zeish_kernel.images.oci.sources import Base
from zeish_kernel.images.tree import Node, Tree
from zeish_kernel.indexes import host

ACCOUNTS = (
    entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nada:x:1000:100::/home/ada:/bin/sh\n"),
    entry("etc/group", b"root:x:0:\nusers:x:100:\ncrew:x:7:ada\n"),
    entry("usr/lib"),
    entry("lib", link="usr/lib"),
)
UNIQUE = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "context").mkdir()
    return tmp_path / "context"


@pytest.fixture
def build(home, empty_home, tiny, folder, tmp_path):
    def load(reference):
        assert reference == "tiny"
        tree = Tree()
        tree.apply(tiny)
        tree.apply(layer(tmp_path / "accounts.tar", *ACCOUNTS))
        return Base(tree, {"FROM_BASE": "base"}, key="tiny")

    def build(text, files=(), *, target=None, reuse=True, **given):
        write(folder, {"Dockerfile": text, **dict(files)})
        file = reading.read(folder / "Dockerfile", given, target, reuse=reuse)
        scratch, indexes, progress = Path(tempfile.mkdtemp(dir=tmp_path)), host.read(), build.lines.append
        cache = step_cache.StepCache(empty_home, scratch, reuse=reuse)

        def open_env(tree):
            return env_setup.open_one(home, tree, indexes, scratch, progress)

        with stages.Build(file, cache, indexes, load, open_env, progress).carried_out() as (base, _):
            return base

    build.lines = []
    return build


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def under(tree, top):
    return sorted(path.removeprefix(f"{top}/") for path, _ in tree.walk() if path.startswith(f"{top}/"))


def facts(tree, path):
    node = tree.get(path, follow=False)
    return node.uid, node.gid, node.mode


ORDINARY = r"""# syntax=docker/dockerfile:1
ARG BASE=tiny
ARG WORD=global
FROM --platform=$BUILDPLATFORM ${BASE} AS Maker
ARG WORD
ARG COUNT=1 TARGETARCH
WORKDIR /out
RUN echo $WORD $COUNT $TARGETARCH \
    # a comment in the middle
    $FROM_BASE > made && chown 5:6 made && ln made twin

FROM absent AS unused
RUN --mount=type=secret,id=x false

FROM tiny
LABEL a=b
EXPOSE 80
ENV A="one two" B=${FROM_BASE:+set}
ENV A=new C=$A
ENV OLD style value
COPY --from=maker /out /got
USER ada
WORKDIR /srv
WORKDIR app
COPY --chown=ada:crew --chmod=750 *.sh sub/ ./lot/
RUN ["sh", "-c", "echo $(id -u) $(id -G) $HOME $PWD [$WORD] $(stat -c %g lot/a.sh) > who"]
SHELL ["/bin/busybox", "env", "VIA=shell", "sh", "-c"]
RUN <<EOF
echo $VIA > script
EOF
RUN <<-'ONE' cat > one && cat <<TWO > two
	$A
	ONE
$A
TWO
RUN <<EOF
#!/bin/busybox ash
echo ${VIA-direct} > shebang
EOF
COPY <<EOF <<"RAW" notes/
"$A" \$A
EOF
$A
RAW
CMD ["never"]
"""


@pytest.mark.usefixtures("each_builder")
def test_an_ordinary_dockerfile(build):
    base = build(ORDINARY, {"a.sh": "a", "b.txt": "b", "sub/deep/c": "c"}, COUNT="2")
    tree = base.tree
    assert (base.workdir, base.user) == ("/srv/app", "ada")
    assert {name: base.env.get(name) for name in ("A", "B", "C", "OLD", "COUNT")} == {
        **{"A": "new", "B": "set", "C": "one two", "OLD": "style value", "COUNT": None}
    }
    assert (tree.read("got/made"), facts(tree, "got/made")) == (b"global 2 amd64 base\n", (5, 6, 0o644))
    assert tree.get("got/made") is tree.get("got/twin")
    assert tree.get("out") is tree.get("etc/hosts") is tree.get(".zeish-script") is None
    assert under(tree, "srv/app/lot") == ["a.sh", "deep", "deep/c"]
    assert facts(tree, "srv/app/lot/deep/c") == (1000, 7, 0o750)
    assert facts(tree, "srv/app/who") == (1000, 100, 0o644)
    assert {
        name: tree.read(f"srv/app/{name}").decode() for name in ("who", "script", "one", "two", "shebang")
    } == {
        "who": "1000 100 7 /home/ada /srv/app [] 7\n",
        "script": "shell\n",
        "one": "$A\n",
        "two": "new\n",
        "shebang": "direct\n",
    }
    assert (tree.read("srv/app/notes/EOF"), tree.read("srv/app/notes/RAW")) == (b'"new" $A\n', b"$A\n")


@pytest.mark.usefixtures("each_builder")
def test_cached_layers_give_the_files_that_the_steps_left(build):
    text = """FROM tiny
RUN mkdir -p /t/gone/deep /t/was-folder/x /t/old/in /t/locked && cd /t && touch was-file old/in/f same locked/f \\
    "$(printf 'odd\\n name')" && ln -s old was-link && echo 1 > edited && chmod 0 locked/f locked
RUN cd /t && rm -r gone was-folder was-file was-link && touch was-folder && mkdir was-file was-link && mv old new \\
    && touch -r edited /tmp/time && echo 2 > edited && touch -r /tmp/time edited && chown 3 locked/f
COPY file /t/locked/
RUN find /t | sort > /seen
"""
    first, again = (build(text, {"file": ""}).tree for _ in range(2))
    assert sum(line.endswith("is cached") for line in build.lines) == 3
    for tree in (first, again):
        assert under(tree, "t") == [
            *(
                "edited",
                "locked",
                "locked/f",
                "locked/file",
                "new",
                "new/in",
                "new/in/f",
                "odd\n name",
                "same",
            ),
            *("was-file", "was-folder", "was-link"),
        ]
        assert {f"/t/{path}".split("\n")[0] for path in under(tree, "t")} < set(
            tree.read("seen").decode().split()
        )
        assert (tree.read("t/edited"), facts(tree, "t/locked/f"), facts(tree, "t/locked")) == (
            *(b"2\n", (3, 0, 0), (0, 0, 0)),
        )
        assert [tree.get(f"t/was-{kind}", follow=False).is_folder for kind in ("file", "folder", "link")] == [
            1,
            0,
            1,
        ]


def test_a_step_runs_again_only_if_it_or_an_earlier_one_has_changed(build, folder, empty_home):
    text = f"FROM tiny\nRUN {UNIQUE} > /1\nCOPY src /src\nRUN {UNIQUE} > /2\nARG N\nRUN {UNIQUE} > /3\n"
    seen = set()

    def ran(*args, **options):
        tree = build(text, *args, **options).tree
        new = [name for name in "123" if tree.read(name) not in seen]
        seen.update(map(tree.read, "123"))
        return "".join(new)

    assert ran({"src/a": "a", ".dockerignore": "**/*.log"}) == "123"
    assert ran({"src/a": "a", "src/b.log": "", "other": ""}) == ""
    assert ran({"src/a": "b"}) == "23"
    (folder / "src/a").chmod(0o755)
    assert ran() == "23"
    assert ran(N="1") == "3"
    assert ran(reuse=False) == "123"
    assert ran() == ""
    files = list(empty_home.folder("images", "steps").iterdir())
    assert max(file.stat().st_size for file in files) < 10_000
    # What followed a layer that is gone can't follow the one that is made in its place.
    for file in files:
        if file.read_bytes().startswith(b"1\0"):
            file.unlink()
    assert ran() == "123"


def test_a_failed_build_keeps_the_steps_before_it(build):
    with pytest.raises(ImageError, match=r"Dockerfile, line 3: RUN failed with status 4 \(oops\)"):
        build("FROM tiny\nRUN touch /a\nRUN touch /b; echo oops; exit 4")
    assert build("FROM tiny\nRUN touch /a\nRUN test ! -e /b").tree.get("a")
    assert "Line 2, `RUN touch /a` is cached" in build.lines


def test_a_stage_is_a_base_and_a_target(build):
    text = "FROM tiny AS a\nARG X=x\nRUN touch /a\nFROM a AS b\nRUN rm /a; touch /$X\nFROM scratch\nCOPY --from=0 /a /"
    assert [path for path, _ in build(text).tree.walk()] == ["a"]
    tree = build(text, target="b").tree
    assert (tree.get("a"), bool(tree.get("x"))) == (None, True)


@pytest.mark.usefixtures("each_builder")
def test_mounts_are_seen_and_not_kept(build):
    text = """FROM tiny
USER ada
WORKDIR /app
RUN --mount=type=cache,target=/var/cache/tool,uid=1000 --mount=type=bind,source=lock,target=lock \\
    --mount=target=/src,rw --mount=type=tmpfs,target=/src/deep/scratch \\
    cat lock >> /var/cache/tool/all && cp /var/cache/tool/all all && touch /src/deep/scratch/x && ls /src > listed
USER root
RUN test ! -e lock -a ! -e /src
RUN --mount=source=lock,target=/lock ! echo > /lock
"""
    assert build(text, {"lock": "1"}).tree.read("app/all") == b"1"
    tree = build(text, {"lock": "2"}).tree
    assert (tree.read("app/all"), tree.read("app/listed").split()) == (
        b"12",
        [b"Dockerfile", b"deep", b"lock"],
    )
    assert under(tree, "app") == ["all", "listed"]
    assert tree.get("var") is tree.get("src") is None


def test_where_copy_puts_things(build):
    text = """FROM tiny
COPY a /t/renamed
COPY a /t
COPY ["with space", "a", "/t/both/"]
COPY nothing* a? /t/none/
COPY --exclude=**/*.md d /t/d
COPY root/ /
"""
    files = dict.fromkeys(["a", "with space", "d/x.md", "d/e/y.md", "d/e/z", "root/lib/so"], "")
    tree = build(text, files).tree
    assert under(tree, "t") == ["a", "both", "both/a", "both/with space", "d", "d/e", "d/e/z", "renamed"]
    assert (tree.get("lib", follow=False).target, under(tree, "usr/lib")) == ("usr/lib", ["so"])


def test_dockerignore(build):
    files = dict.fromkeys(["keep", "a.log", "sub/a.log", "big/x", "big/wanted", "hidden/x"], "")
    ignore = "\ufeff*.log\r\n# note\r\nbig\r\n!big/wanted\r\nhidden/\r\nDockerfile\r\n.dockerignore"
    tree = build("FROM scratch\nCOPY . /c", {**files, ".dockerignore": ignore}).tree
    assert under(tree, "c") == ["big", "big/wanted", "keep", "sub", "sub/a.log"]
    with pytest.raises(ImageError, match=r"line 2: 'a.log' is not in .*\.dockerignore"):
        build("FROM scratch\nCOPY a.log /")


def test_a_context_reaches_nothing_outside_its_folder(build, folder, tmp_path):
    write(tmp_path, {"outside/private": "private", "context/inside": "inside"})
    for name, target in (("absolute", tmp_path / "outside"), ("relative", "../outside"), ("own", "inside")):
        (folder / name).symlink_to(target)
    for source in (
        "../outside/private",
        "absolute/private",
        "relative/private",
        "relative",
        tmp_path / "outside",
    ):
        for step in ("COPY {} /x", "ARG S={}\nADD $S /x", "RUN --mount=source={},target=/x true"):
            with pytest.raises(ImageError, match="Dockerfile's folder"):
                build(f"FROM tiny\n{step.format(source)}")
    tree = build("FROM scratch\nCOPY . /all\nCOPY */* own /some/").tree
    assert tree.get("all/relative", follow=False).target == "../outside"
    assert (under(tree, "some"), tree.read("some/own")) == (["own"], b"inside")


def test_add_unpacks_a_tar_and_downloads_a_url(build, folder, tmp_path, monkeypatch):
    tar = layer(tmp_path / "a.tar", entry("top/file", b"in", uid=4, gid=5, mode=0o640)).read_bytes()
    files = {"a.tgz": gzip.compress(tar), "text.gz": gzip.compress(b"text")}
    with serving(folder) as mirror, serving(folder) as private:
        monkeypatch.setenv("PIP_INDEX_URL", mirror.url)
        checked = f"--checksum=sha256:{hashlib.sha256(files['a.tgz']).hexdigest()}"
        tree = build(f"FROM tiny\nADD *gz /t/\nADD {checked} {mirror.url}/a.tgz?x /t/", files).tree
        assert under(tree, "t") == ["a.tgz", "text.gz", "top", "top/file"]
        assert (facts(tree, "t/top/file"), tree.read("t/a.tgz")) == ((4, 5, 0o640), files["a.tgz"])
        for source, why in (
            (f"{checked} {mirror.url}/text.gz", "has the checksum"),
            (f"{private.url}/a", "403"),
        ):
            with pytest.raises(ImageError, match=why):
                build(f"FROM tiny\nADD {source} /t/")
    assert private.paths == []


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        ("ONBUILD RUN x", "ONBUILD is not supported"),
        ("RUN --mount=type=secret,id=a x", "RUN --mount=type=secret is not"),
        ("RUN --mount=type=cache,target=/a,from=b x", "RUN --mount=type=cache,from is not"),
        ("RUN --mount=type=cache x", "The mount has no target"),
        ("RUN --network=host x", "RUN --network=host is not"),
        ("COPY --parents a b", "COPY --parents is not"),
        ("COPY --from=3 a b", "'3' is no earlier stage"),
        ("COPY absent /", "'absent' is not in"),
        ("COPY one", "COPY lacks an argument"),
        ("ADD git@example.invalid:a/b.git /b", "ADD of a git repository"),
        ("SHELL bash -c", "SHELL takes a JSON list"),
        ('RUN ["a\\u0000"]', "RUN holds a character"),
        ("FROM --platform=linux/arm64 a", "FROM --platform=linux/arm64 is not"),
        ("FROM a b", "FROM is malformed"),
        ("FROM $UNSET", "'' is no earlier stage or image"),
        ("RUNN x", "unknown instruction: RUNN"),
        ("RUN <<EOF\nx", "unterminated heredoc"),
    ],
)
def test_what_cant_be_honoured_is_refused_by_reading_alone(folder, lines, why):
    write(folder, {"Dockerfile": f"FROM tiny\nRUN true\n{lines}\n"})
    with pytest.raises(ImageError, match=f"^Dockerfile, line 3: {why}"):
        reading.read(folder / "Dockerfile", {})


@pytest.mark.parametrize(
    ("text", "options", "why"),
    [
        ("# syntax=other/frontend\nFROM tiny", {}, "line 1: syntax=other/frontend is not"),
        ("# nothing", {}, "has no FROM"),
        ("RUN x", {}, "RUN comes before any FROM"),
        ("FROM tiny", {"TYPO": "1"}, "has no ARG 'TYPO'"),
        ("FROM tiny", {"target": "x"}, "has no stage 'x'"),
        ("FROM tiny\nUSER bob\nRUN true", {}, "line 3: The user 'bob' is not in"),
        ("FROM tiny\nCOPY --chmod=rw Dockerfile /", {}, "line 2: 'rw' is no mode"),
        ("FROM tiny\nRUN touch /bin/.wh.sh", {}, "line 2: An image can't hold 'bin/.wh.sh'"),
        ("FROM tiny\nWORKDIR /bin/sh", {}, "line 2: /bin/busybox is not a folder"),
        ("FROM tiny\nCOPY Dockerfile Dockerfile /x", {}, "line 2: Several files"),
    ],
)
def test_a_mistake_is_named(build, text, options, why):
    with pytest.raises(ImageError, match=why):
        build(text, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(build, encoding):
    text = "# escape=`\r\nfrom tiny\r\nRUN echo a `\r\n  b > /a\r\nCOPY <<EOF /b\r\né\r\nEOF\r\n"
    tree = build(text.encode(encoding)).tree
    assert (tree.read("a"), tree.read("b").decode()) == (b"a b\n", "é\n")


@given(
    st.integers(0, 0o777), st.from_regex(r"[ugoa]{1,2}[-+=][rwxX]{0,3}(,[ugo][-+][rwxs])?", fullmatch=True)
)
def test_a_symbolic_mode_means_what_it_does_to_chmod(mode, change):
    with tempfile.NamedTemporaryFile() as file:
        os.chmod(file.name, mode)
        subprocess.run(["chmod", change, file.name], check=True)
        assert changed_mode(Node(stat.S_IFREG, mode), change) == stat.S_IMODE(os.stat(file.name).st_mode)


def test_trimming_drops_the_idle_and_then_the_least_recently_used(empty_home, tmp_path):
    cache, files = (
        step_cache.StepCache(empty_home, tmp_path, reuse=True),
        empty_home.folder("images", "steps"),
    )
    for name, age in (("idle", step_cache.IDLE_SECONDS + 9), ("used", 90), ("old", 60), ("new", 30)):
        (draft := cache.draft()).write_text("1234")
        cache.keep(name, draft)
        os.utime(draft, (time.time() - age, 0))
    held = cache.find("used")
    for most, left in ((100, {"used", "old", "new"}), (8, {"used", "new"}), (0, set())):
        step_cache.trim(empty_home, most)
        assert set(os.listdir(files)) == left
    assert held.read_text() == "1234"
