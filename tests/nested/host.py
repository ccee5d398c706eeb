"""Boots the nested host, and runs commands in it."""

import base64
import compileall
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nested import CACHE, CHECKOUT, PYTHONPATH, binary
from nested.system import program, root_filesystem
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import is_held, locked
from zeish_kernel.base.microvm import MACHINE
from zeish_kernel.images import catalog
from zeish_kernel.images.build import builder
from zeish_kernel.images.linux import ensure as ensure_linux
from zeish_kernel.images.records import Linux

HOME = "/disk/home"
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/disk/bin:/usr/bin",
    "HOME": "/disk/tester",
    "USER": "tester",
    "TMPDIR": "/disk/tmp",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": PYTHONPATH,
    "ZEISH_HOME": HOME,
    "ZEISH_TEST_HOME": HOME,
    "ZEISH_PRELOAD": "false",
    "ZEISH_PATIENCE": "20",
    "CI": os.environ.get("CI", ""),
}
# It vouches for the image, since to verify it again there would take a minute.
_PREPARE = """
import os, pathlib, sys
from zeish_kernel.base import home, stamps
assert os.access("/dev/kvm", os.W_OK), "It has no usable /dev/kvm."
stamps.Stamps(home.Home()).put(pathlib.Path(sys.argv[1]), sys.argv[2])
"""


class NestedHostError(Exception):
    """The nested host didn't boot, died or fell silent."""


@contextmanager
def _interrupting(port: socket.socket) -> Iterator[None]:
    """Send a space each second, which raises an interrupt and nothing else.

    At a guest's exit QEMU changes the CPU's interrupt flags without a lock, and can so erase the timer's request.
    The CPU then sleeps with that vector pending in its APIC, until some other interrupt comes.
    """

    def send() -> None:
        with suppress(OSError):
            while not done.wait(1):
                port.sendall(b" ")

    done, thread = threading.Event(), threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class NestedHost:
    """The checkout's nested host for one driver. Those of several drivers can run at once."""

    def __init__(self, vmm: str) -> None:
        self.vmm = vmm
        self.folder = CACHE / vmm
        self._lock = CACHE / f"{vmm}.lock"

    @contextmanager
    def running(self, home: Home, *, memory_gib: int = 6) -> Iterator[None]:
        """Keep it up. Its own home starts with the Linux and the default image of `home`."""
        linux, folder = ensure_linux(home, print), self.folder
        image = catalog.verified(home, builder.ensure(home, "default", print).id)
        root_file = image.root.relative_to(home.path)
        parts = ("linux", "images/names/default.json", root_file, root_file.with_suffix(".json"))
        seed = {f"home/{part}": home.path / part for part in parts}
        root = root_filesystem(linux)
        with locked(self._lock, waiting=lambda: print("Waiting for another nested host to stop.")):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700)
            _make_initramfs(folder / "initramfs", linux)
            _make_disk(folder / "disk", seed, binary.for_nested_host())
            _make_reflink_disk(folder / "reflink")
            (folder / "root").symlink_to(root)
            with (folder / "console").open("wb") as console:
                qemu = subprocess.Popen(
                    _qemu(linux, memory_gib),
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=console,
                    stderr=console,
                )
            try:
                while not (folder / "port").exists() and qemu.poll() is None:
                    time.sleep(0.05)
                argv, said = [sys.executable, "-c", _PREPARE, f"{HOME}/{root_file}", image.id], bytearray()
                if self.run(argv, said.extend, silence=300):
                    raise self._error(f"isn't ready ({said.decode().strip()})")
                yield
            finally:
                qemu.kill()
                qemu.wait()
                for name in ("disk", "reflink", "port"):
                    (folder / name).unlink(missing_ok=True)

    def is_up(self) -> bool:
        return is_held(self._lock)

    def run(
        self,
        argv: Sequence[str],
        output: Callable[[bytes], object],
        *,
        env: Mapping[str, str] | None = None,
        root: bool = False,
        silence: float | None = None,
    ) -> int:
        """Run `argv` on a fresh copy of the checkout, and return its exit status.

        Whatever it leaves running is killed. `silence` is how many seconds it may go without output.
        """
        names, archive = _pack_checkout()
        request = {
            "id": uuid.uuid4().hex,
            "argv": list(argv),
            "env": {**ENVIRONMENT, "ZEISH_VMM": self.vmm, **(env or {})},
            "root": root,
        }
        request |= {"checkout": str(CHECKOUT), "names": names, "tar": base64.b64encode(archive).decode()}
        folder = os.open(self.folder, os.O_PATH)
        try:
            with locked(self.folder / "command.lock"), socket.socket(socket.AF_UNIX) as port:
                port.settimeout(silence)
                # A socket's path holds only 107 bytes, and the checkout may be anywhere.
                port.connect(f"/proc/self/fd/{folder}/port")
                port.sendall(b"\n" + json.dumps(request).encode() + b"\n")
                with _interrupting(port):
                    for line in port.makefile("rb"):
                        if request["id"].encode() in line:
                            reply = json.loads(line)
                            if "status" in reply:
                                return reply["status"]
                            output(base64.b64decode(reply["output"]))
        except OSError as error:
            raise self._error(f"doesn't answer ({error})") from error
        finally:
            os.close(folder)
        raise self._error("died")

    def _error(self, what: str) -> NestedHostError:
        console = (self.folder / "console").read_text(errors="replace")[-3000:]
        return NestedHostError(f"The nested host {what}. Its console ends:\n{console}")


# It has no AVX2, which QEMU 7.2 gets wrong, and so its guests have none. AVX stays: with XSAVE and no AVX a guest's
# Linux refuses its own signal frames, and Firecracker needs XSAVE.
# OpenBLAS would take AVX2 for granted in a Zen's family.
CPU = "EPYC,family=18,+svm,+npt,+nrip-save,-avx2,-fma,-f16c,-bmi1,-bmi2,-adx,-sha-ni,-sse4a"


def _qemu(linux: Linux, memory_gib: int) -> list[str]:
    bogomips = re.search(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())[1]
    command_line = [
        "console=ttyS0 quiet panic=-1 reboot=t",
        # An emulated CPU's clock can't be calibrated reliably, and a watchdog would then distrust it.
        f"tsc_early_khz={round(float(bogomips) * 500)} tsc=reliable no_timer_check nowatchdog",
        # Each of these costs emulated time, and guards nothing in a throw-away host.
        "mitigations=off init_on_alloc=0 audit=0 nokaslr norandmaps cryptomgr.notests lsm=landlock,yama",
    ]
    return [
        *("setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"),
        *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-accel", "tcg,tb-size=1024", "-M", MACHINE, "-cpu", CPU),
        *("-m", f"{memory_gib}G", "-kernel", str(linux.vmlinux), "-initrd", "initramfs"),
        *("-append", " ".join(command_line)),
        *("-drive", "id=root,file=root,format=raw,if=none,readonly=on"),
        *("-device", "virtio-blk-device,drive=root"),
        *("-drive", "id=disk,file=disk,format=raw,if=none,cache=unsafe"),
        *("-device", "virtio-blk-device,drive=disk"),
        *("-drive", "id=reflink,file=reflink,format=raw,if=none,cache=unsafe"),
        *("-device", "virtio-blk-device,drive=reflink"),
        *("-chardev", "socket,id=port,path=port,server=on,wait=off"),
        *("-device", "virtio-serial-device", "-device", "virtserialport,chardev=port"),
    ]


def _make_initramfs(path: Path, linux: Linux) -> None:
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        (tree / "modules").mkdir()
        for order, module in enumerate(linux.modules):
            shutil.copy(module, tree / "modules" / f"{order:02}-{module.name}")
        shutil.copy(linux.busybox, tree / "busybox")
        shutil.copy(here / "agent.py", tree)
        shutil.copy(here / "init.sh", tree / "init")
        (tree / "init").chmod(0o755)
        (tree / "python").write_text(sys.executable)
        names = "\n".join(str(entry.relative_to(tree)) for entry in sorted(tree.rglob("*")))
        pack = [linux.busybox, "cpio", "-o", "-H", "newc", "-R", "0:0"]
        path.write_bytes(subprocess.check_output(pack, input=names.encode(), cwd=tree))


def _make_disk(path: Path, seed: Mapping[str, Path], programs: Mapping[str, Path]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, "bin").mkdir()
        for name, source in programs.items():
            shutil.copy(source, Path(scratch, "bin", name))
        for name, source in seed.items():
            (target := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, symlinks=True, copy_function=_link_or_copy)
            else:
                _link_or_copy(source, target)
        options = ["-q", "-t", "ext4", "-m", "0", "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard"]
        subprocess.run(
            [program("mke2fs"), *options, "-d", scratch, path, "32G"], check=True, capture_output=True
        )


def _make_reflink_disk(path: Path) -> None:
    """XFS, for `/reflink`. Without xfsprogs the disk stays blank, and the tests that want it skip."""
    with path.open("wb") as disk:
        disk.truncate(6 << 30)
    if mkfs := program("mkfs.xfs"):
        subprocess.run([mkfs, "-q", "-m", "reflink=1", path], check=True, capture_output=True)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _pack_checkout() -> tuple[list[str], bytes]:
    """The checkout's sources as a tar file, compiled here because compiling under emulation is slow."""

    def readable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        entry.mode = 0o755 if entry.mode & 0o100 else 0o644
        return entry

    folders = ["zeish_kernel", "guest", "provisioner", "tests", "benchmarks", "notebooks", "scripts"]
    names = [
        name
        for name in (*folders, "pyproject.toml", "README.md", ".cache/wheel")
        if (CHECKOUT / name).exists()
    ]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name in names:
            compileall.compile_dir(CHECKOUT / name, quiet=2)
            for path in [CHECKOUT / name, *sorted((CHECKOUT / name).rglob("*"))]:
                if ".pyc." not in path.name:  # another process is writing it, and is about to rename it
                    archive.add(path, str(path.relative_to(CHECKOUT)), recursive=False, filter=readable)
    return names, packed.getvalue()
