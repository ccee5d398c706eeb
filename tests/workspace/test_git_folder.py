"""What a guest gets of `.git`, read by the real git."""

import subprocess

import pytest


def git(folder, *words):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True)


def copy(data, path, to):
    """As the guest's mount would show it."""
    to.mkdir()
    for name in data.answer({"op": "list", "path": path})[1].decode().split("\0")[:-1] + [
        "fHEAD",
        "findex",
    ] * (to.name == ".git"):
        if name[0] == "d":
            copy(data, f"{path}/{name[1:]}", to / name[1:])
        else:
            (to / name[1:]).write_bytes(
                data.answer({"op": "read", "path": f"{path}/{name[1:]}", "size": 1 << 20})[1]
            )


@pytest.mark.parametrize("kind", ["plain", "index 4", "sha256", "worktree"])
async def test_status_and_log_are_the_hosts_and_no_login_is_there(plain_kernel, root, tmp_path, kind):
    git(root, "init", "-q", *["--object-format=sha256"] * (kind == "sha256"))
    (root / ".github").mkdir()
    for name in (".github/ci.yml", "a" * 200, "a.py", "kaggle.json", "z.py"):
        (root / name).write_text(name)
    git(root, "add", ".")
    git(root, "commit", "-qm", "first")
    git(root, "remote", "add", "origin", "https://me:s3cret@example.org/r")
    for name in ("FETCH_HEAD", "hooks/pre-push", "objects/info/http-alternates"):
        (root / ".git" / name).write_text("https://me:s3cret@example.org/r")
    if kind == "worktree":
        git(root, "worktree", "add", "-q", root := tmp_path / "other")
    if kind == "index 4":
        git(root, "update-index", "--index-version", "4")
    kernel = await plain_kernel(root, git=True)
    (kernel.here / "z.py").write_text("changed")
    copy(kernel.workspace._data, f"{root}/.git", kernel.here / ".git")
    assert git(kernel.here, "status", "--porcelain") == " M z.py\n"
    assert git(kernel.here, "log", "--format=%H %s") == git(root, "log", "--format=%H %s")
    assert not any(b"s3cret" in path.read_bytes() for path in kernel.here.rglob("*") if path.is_file())
    for name in ("FETCH_HEAD", "hooks/pre-push", "objects/../FETCH_HEAD", "objects/info/http-alternates"):
        assert kernel.workspace._data.answer({"op": "read", "path": f"{root}/.git/{name}", "size": 99})[0][
            "errno"
        ]


async def test_a_strangers_project_leads_to_no_other_repository(plain_kernel, root, tmp_path):
    git(root, "init", "-q")
    (tmp_path / "outside/.git").write_text(f"gitdir: {root}/.git\n")
    kernel = await plain_kernel(tmp_path / "outside", git=True)
    assert (
        "another project's repository" in kernel.first
        and not kernel.workspace.wake_args("new")["data_folders"]
    )
