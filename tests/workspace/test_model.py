"""Random operations by the host and by two machines, against a plain folder. ZEISH_TEST_SEEDS gives more seeds."""

import contextlib
import itertools
import os
import random
import shutil
import time

import pytest
from workspace.plain_guest import tree_of

from zeish_guest.workspace.tree import name_of, renamed, within

FOLDERS = ["", "", "a", "a/b", "ds", "ds/g=1", "u.csv", ".hid"]
NAMES = ["x.csv", "y.txt", "u.csv", "m.pkl", "s.py", "part-0.parquet", "part-1.parquet", ".env2", "a", "b"]


class Model:
    def __init__(self, seed, root, plain, mode, start):
        self.random, self.root, self.plain, self.mode, self.start = (
            random.Random(seed),
            root,
            plain,
            mode,
            start,
        )
        self.numbers = itertools.count(1)
        self.users = {}
        """The user's own files, which `add` never changes."""

    def path(self):
        return os.path.join(self.random.choice(FOLDERS), self.random.choice(NAMES))

    def operation(self, *, by_user=False):
        """Returns the paths that it touches, and a function that does it below a folder, if it can be done."""
        kind = self.random.choice(
            ["write"] * 4
            + ["append", "replace", "remove", "remove", "rename", "rotate", "folder", "mode", "link"]
        )
        path, other, number = self.path(), self.path(), next(self.numbers)
        if kind in ("rename", "rotate", "append", "mode") and (there := sorted(tree_of(self.plain))):
            path = self.random.choice(there)
        if kind in ("remove", "rename") and self.random.random() < 0.4:
            path = self.random.choice(FOLDERS[2:])
        if by_user and (".hid" in path + other or ".env" in path + other):
            return self.operation(by_user=True)
        content = b"<%d>" % number * self.random.choice([1, 1, 1, 9000])
        mode = self.random.choice([0o600, 0o755, 0o644])

        def do(top):
            full = top / path
            if any(above.is_symlink() for name in (path, other) for above in (top / name).parents):
                return
            with contextlib.suppress(OSError):
                if kind in ("remove", "replace", "folder") and os.path.lexists(full):
                    shutil.rmtree(full) if full.is_dir() and not full.is_symlink() else full.unlink()
                if kind == "rotate":
                    full.rename(top / other)
                if kind in ("write", "append", "replace", "rotate") and not full.is_symlink():
                    full.parent.mkdir(parents=True, exist_ok=True)
                    with full.open("ab" if kind == "append" else "wb") as file:
                        file.write(content)
                    os.utime(full, ns=(10**18 + number, 10**18 + number))
                elif kind == "rename":
                    full.rename(top / other)
                elif kind == "folder":
                    full.mkdir(parents=True)
                elif kind == "mode" and full.is_file() and not full.is_symlink():
                    full.chmod(mode)
                elif kind == "link":
                    full.symlink_to(f"to-{number}")

        print("user" if by_user else "cell", kind, path, other, number)
        return [path, other] if kind in ("rename", "rotate") else [path], do

    def change(self, *tops, by_user=False, avoid=()):
        touched = []
        for _ in range(self.random.randint(1, 4)):
            paths, do = self.operation(by_user=by_user)
            if any(
                within(path.partition("/")[0], other.partition("/")[0]) for path in paths for other in avoid
            ):
                print("  not done")
                continue
            before, stamps = tree_of(self.root, times=True), set(self.stamps().values())
            time.sleep(0.005 * by_user)  # a file's ctime comes from a coarse clock
            for top in tops:
                do(top)
            touched += paths
            if by_user:
                self.note_users(before)
                # The host has no execute bit of a guest's, so a file that the user touches has none.
                for top, (path, now) in itertools.product(tops[1:], self.stamps().items()):
                    if now not in stamps and (top / path).is_file():
                        (top / path).chmod((self.root / path).stat().st_mode)
        return touched

    def stamps(self):
        files = (path for path, one in tree_of(self.root).items() if isinstance(one, bytes))
        return {path: ((status := (self.root / path).stat()).st_ino, status.st_ctime_ns) for path in files}

    def note_users(self, before):
        now = tree_of(self.root, times=True)
        outputs = {(name_of(path), e) for path, e in before.items() if path not in self.users}
        self.users = {
            path: e
            for path, e in now.items()
            if e != "folder" and (path in self.users or (name_of(path), e) not in outputs)
        }

    async def quiet(self):
        for kernel in self.kernels * 3:
            if said := await kernel.sync():
                print("  said:", said)
        assert all(kernel.is_out for kernel in self.kernels)

    def check(self):
        for kernel in self.kernels:
            assert tree_of(kernel.guest.folder, times=True) == tree_of(self.plain, times=True)
        on_host, held = tree_of(self.root, times=True), self.kernels[0].held()
        if self.mode == "add":
            assert {path: on_host.get(path) for path in self.users} == self.users
            assert all(
                path in self.users
                for path, one in on_host.items()
                if one != "folder" and path.endswith((".py", ".pkl"))
            )
        if not held:
            assert tree_of(self.root) == tree_of(self.plain)
        assert not held or self.mode != "direct"

    def take_from(self, folder):
        shutil.rmtree(self.plain)
        shutil.copytree(folder, self.plain, symlinks=True, ignore=shutil.ignore_patterns("zeish-out", ".git"))

    async def do_cell(self, kernel):
        self.change(kernel.guest.folder, self.plain)
        await kernel.sync()

    async def do_edit(self, kernel):
        self.change(self.root, self.plain, by_user=True, avoid=kernel.held())

    async def do_rename_folder(self, kernel):
        """The user does, with whatever is held in it or still to come out."""
        trees = [tree_of(self.root), tree_of(self.plain)]
        self.change(kernel.guest.folder, self.plain)
        trees.append(tree_of(self.plain))
        if folders := [
            p for p in trees[0] if "." not in p and all(tree.get(p) == "folder" for tree in trees)
        ]:
            moves = {(old := self.random.choice(sorted(folders))): f"r{next(self.numbers)}"}
            print("user renames", moves)
            for top in (self.root, self.plain):
                (top / old).rename(top / moves[old])
            self.users = {renamed(path, moves): one for path, one in self.users.items()}

    async def do_all_at_once(self, kernel):
        """Whatever one side has written since they agreed is somewhere afterwards."""
        agreed = [tree_of(top) for top in (self.root, *(one.guest.folder for one in self.kernels))]
        self.change(self.root, by_user=True)
        for one in self.kernels:
            self.change(one.guest.folder)
        old = {content for tree in agreed for content in tree.values()}
        trees = [tree_of(top) for top in (self.root, *(one.guest.folder for one in self.kernels))]
        new = {content for tree in trees for content in tree.values() if content not in old}
        await self.quiet()
        kept = [one for one in tree_of(kernel.guest.folder).values() if isinstance(one, bytes)]
        for content in (one for one in new if isinstance(one, bytes)):
            assert any(content.rpartition(b"<")[2] in one for one in kept), content[-20:]
        self.take_from(kernel.guest.folder)

    async def do_undo(self, kernel):
        saved, copy, touched = kernel.snapshot(), self.plain.with_name("then"), list(kernel.held())
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(self.plain, copy, symlinks=True)
        for _ in range(self.random.randint(1, 3)):
            touched += self.change(kernel.guest.folder, self.plain)
            await self.quiet()
        later = kernel.snapshot()
        self.change(self.root, self.plain, copy, by_user=True, avoid=touched)
        for snapshot, folder in [(saved, copy), (later, self.plain), (saved, copy)][
            : self.random.choice([1, 3])
        ]:
            print("restore", await kernel.restore(snapshot))
            await self.quiet()
            assert tree_of(kernel.guest.folder, times=True) == tree_of(folder, times=True)
        self.take_from(copy)
        for snapshot in (saved, later):
            await snapshot.stop()

    async def do_kill(self, kernel):
        self.change(kernel.guest.folder, self.plain)
        await kernel.kill()

    async def do_next_kernel(self, kernel):
        await kernel.stop()
        self.kernels[self.kernels.index(kernel)] = await self.start(
            notebook=kernel.notebook.name, workspace=self.mode
        )

    async def do_apply(self, kernel):
        before = tree_of(self.root, times=True)
        kernel.settle(apply=True)
        self.note_users(before)
        assert not kernel.held()

    async def do_discard(self, kernel):
        before = tree_of(self.root, times=True)
        kernel.settle(apply=False)
        assert not kernel.held() and tree_of(self.root, times=True) == before
        await self.quiet()
        assert tree_of(kernel.guest.folder) == tree_of(self.root)
        self.take_from(kernel.guest.folder)


STEPS = (
    ["cell"] * 6
    + ["edit"] * 3
    + ["all_at_once", "undo", "rename_folder"] * 2
    + ["kill", "next_kernel", "apply", "discard"]
)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ZEISH_TEST_SEEDS", 4))))
@pytest.mark.parametrize("mode", ["add", "sync", "direct"])
async def test_machines_have_the_tree_of_a_plain_folder(plain_kernel, root, tmp_path, mode, seed):
    (plain := tmp_path / "plain").mkdir()
    model = Model(seed, root, plain, mode, plain_kernel)
    for _ in range(3):
        model.change(root, plain, by_user=True)
    model.kernels = [await plain_kernel(notebook=f"{name}.ipynb", workspace=mode) for name in "pq"]
    for _ in range(30):
        step, kernel = model.random.choice(STEPS), model.random.choice(model.kernels)
        print("--", step, kernel.notebook.name)
        await getattr(model, f"do_{step}")(kernel)
        await model.quiet()
        model.check()
