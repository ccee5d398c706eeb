"""A build environment in a QEMU machine, for hosts where bubblewrap can't make namespaces.

The guest is busybox alone, since the image may not have a Python yet. It reads shell commands from a
serial port, and tar files pass both ways on a raw disk.
"""

import os
import re
import secrets
import shlex
import socket
import stat
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from zeish_kernel.base import cpio, emulation, kvm, landlock, microvm, vmm_filter
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.programs import require
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images import stopping
from zeish_kernel.images.build.build_env import INPUTS, MOUNTED, BuildEnv, Serve
from zeish_kernel.images.folders import Listing
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.records import Linux
from zeish_kernel.images.tree import Extent, Node, Tree

_DISK = 32 << 30
_BOOT_SECONDS = 300
_LARGEST_LISTING = 256 << 20

_INIT = """#!/busybox sh
/busybox mkdir -p /bin /dev /etc /proc /sys /work /inputs
/busybox --install -s /bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /*.ko; do insmod $module; done
until port=$(ls /dev/vport*p1 2> /dev/null); do sleep 0.1; done
exec sh <> $port >&0 2>&0
"""
_SET_UP = """
for disk in /sys/block/vd*; do ln -s /dev/${disk##*/} /$(cat $disk/serial); done
ip link set lo up; ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0
mount -t ext4 -o nobarrier,noinit_itable /scratch /work; mkdir /work/inputs
"""
_MOUNT = f"""
mount -t tmpfs dev /work/root/dev; cd /work/root/dev; mkdir -m 1777 shm; mkdir pts /work/root{INPUTS}
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty .
ln -s /proc/self/fd fd; ln -s fd/0 stdin; ln -s fd/1 stdout; ln -s fd/2 stderr; ln -s pts/ptmx ptmx
mount -t devpts pts pts; mount -o bind /work/inputs /work/root{INPUTS}; mount -t proc proc ../proc
"""
# Only `su` sets a list of groups. It stays root, so that nsenter can change both root and folder.
# Given a bare name, nsenter would run busybox's program of that name in place of the image's.
_STEP = """
echo step:x:0:{gid}::/:/bin/sh > /etc/passwd; printf %s '{groups}' > /etc/group
chmod 666 /proc/self/fd/1; mount -t proc proc /work/root/proc
{mounts}
program=$({enter} which -- "$0") || {{ echo "$0: not found"; exit 127; }}
su step -c 'exec "$@"' -- sh {enter} "$program" "$@"; exit $?
"""
# busybox's xargs must read from a pipe: the applets that it runs move a file's offset.
_LIST = r"""
find . -xdev -mindepth 1 \( -type d -o -type f -o -type l -o -type p \) -print0 > /work/names
cat /work/names | xargs -0r stat -c '%i %z'; cat /work/names
"""
# QEMU runs this for each of the guest's connections, with the connection as its standard input and output.
_FORWARD = """
import os, select, socket
host = socket.socket(socket.AF_UNIX)
host.connect("proxy")
guest = socket.socket(fileno=0)
guest.setblocking(True)
while True:
    ready = select.select([guest, host], [], [])[0][0]
    if not (data := ready.recv(1 << 16)):
        break
    (host if ready is guest else guest).sendall(data)
"""


class Vm(BuildEnv):
    proxy = "10.0.2.100:3128"

    def __init__(self, tree: Tree, folder: Path, linux: Linux, serve: Serve, progress: Progress) -> None:
        super().__init__(tree, folder, progress)
        self._mailbox = folder / "mailbox"
        for disk in (self._mailbox, folder / "scratch"):
            with disk.open("wb") as stream:
                stream.truncate(_DISK)
        mke2fs = require("mke2fs", "e2fsprogs", "Building an image without bubblewrap")
        options = ["-qF", "-t", "ext4", "-O", "^has_journal", "-E", "lazy_itable_init=1"]
        done = subprocess.run([mke2fs, *options, folder / "scratch"], capture_output=True)
        if done.returncode:
            raise ImageError(f"mke2fs failed ({last_words(done.stderr)})", "check the free disk space")
        with ExitStack() as stack:
            stack.enter_context(serve(stack.enter_context(_listen(folder))))
            use_kvm = not kvm.obstacle()
            try:
                stack.enter_context(self._boot(linux, use_kvm=use_kvm))
            except ImageError as error:
                if not use_kvm:
                    raise
                # Only a boot can tell whether KVM works.
                progress(f"{error.cause}. It is tried without KVM, which is slow")
                stack.enter_context(self._boot(linux, use_kvm=False))
            self._port.settimeout(None)
            self._require(_SET_UP)
            self.add(tree)
            self._require(_MOUNT)
            self._stack = stack.pop_all()

    def _boot(self, linux: Linux, *, use_kvm: bool) -> ExitStack:
        """Returns what stops it."""
        with ExitStack() as stack:
            self._port, far_end = map(stack.enter_context, socket.socketpair())
            self._lines = stack.enter_context(self._port.makefile("rb"))
            qemu = stack.enter_context(_start(self._folder, linux, far_end, use_kvm=use_kvm))
            stack.callback(qemu.kill)
            stack.enter_context(stopping.watching(qemu))
            far_end.close()
            self._port.settimeout(patience(40) if use_kvm else _BOOT_SECONDS)
            self._require("true")
            return stack.pop_all()

    def give(self, files: Mapping[str, Path]) -> None:
        parcel = Tree()
        for name, file in files.items():
            parcel.put(name, Node(stat.S_IFREG, 0o644, content=Extent(file, 0, file.stat().st_size)))
        self._put("inputs", parcel)

    def _execute(self, argv: list[str], on_line: Callable[[bytes], None]) -> int:
        mounts = []
        for area, target, writable in self._mounts:
            point = shlex.quote(f"/work/root{target}")
            mounts.append(f"mount -o bind /work/{area}/{MOUNTED} {point}")
            mounts += [f"mount -o remount,bind,ro {point}"] * (not writable)
        enter = ["/bin/env", "-i", *(f"{key}={value}" for key, value in self.env.items())]
        enter += ["/bin/nsenter", "-F", "-r/work/root", f"-w/work/root{self.workdir}", f"-S{self.user.uid}"]
        script = _STEP.format(
            gid=self.user.gid,
            groups="".join(f"g{gid}:x:{gid}:step\n" for gid in self.user.groups),
            mounts="\n".join(mounts),
            enter=shlex.join([*enter, "--"]),
        )
        # The pid namespace ends what the step leaves running.
        return self._shell(shlex.join(["unshare", "-mpf", "sh", "-ec", script, *argv]), on_line)

    def _put(self, area: str, layer: Tree) -> None:
        with self._mailbox.open("r+b") as stream:
            layer.write_tar(stream)
            source = _from_mailbox(stream.tell())
        self._require(f"mkdir -p /work/{area}; {source} | tar -x --numeric-owner -C /work/{area}")

    def _list(self, area: str) -> Listing:
        with self._collect(f"cd /work/{area}{_LIST}", _LARGEST_LISTING) as file:
            # No stamp holds a slash, and each name starts with one.
            stamps, _, names = file.read_bytes().partition(b"./")
        try:
            pairs = zip(
                (b"\0./" + names).split(b"\0./")[1:] if names else [], stamps.splitlines(), strict=True
            )
            return {os.fsdecode(name.rstrip(b"\0")): (int(stamp.split()[0]), stamp) for name, stamp in pairs}
        except (ValueError, IndexError):
            raise ImageError(
                "The build's machine gave no usable list of files", "try the build again"
            ) from None

    @contextmanager
    def _fetch(self, area: str, paths: list[str]) -> Iterator[Tree]:
        with self._mailbox.open("r+b") as stream:
            size = stream.write(b"".join(os.fsencode(f"./{path}\0") for path in paths))
        self._require(f"{_from_mailbox(size)} > /work/names")
        pack = f"cd /work/{area}; cat /work/names | xargs -0r tar -c --no-recursion --numeric-owner -f -"
        with self._collect(pack, _DISK) as file:
            tree = Tree()
            tree.apply(file, several=True)
            yield tree

    def _remove(self, area: str, path: str) -> None:
        self._require(shlex.join(["rm", "-rf", f"/work/{area}/{path}"]))

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def _collect(self, script: str, most: int) -> Iterator[Path]:
        """What a script prints. The guest has run the image's code, so this is a copy that it can't change."""
        size = self._require(
            f"set -o pipefail; ({script}) | tee /mailbox | wc -c; blockdev --flushbufs /mailbox"
        )
        if not size.isdecimal() or len(size) > 20 or int(size) > most:
            raise ImageError(f"The build's machine has too many files ({size})", "make a smaller image")
        # QEMU may write in its own folder.
        with tempfile.NamedTemporaryFile(dir=self._folder.parent) as copy:
            copy.writelines(Extent(self._mailbox, 0, int(size)).chunks())
            copy.flush()
            yield Path(copy.name)

    def _require(self, script: str) -> str:
        """Returns the last line that it printed."""
        output: deque[bytes] = deque(maxlen=20)
        if self._shell(shlex.join(["sh", "-ec", script]), output.append):
            why = last_words(b"".join(output), 3)
            raise ImageError(f"The build's machine failed ({why})", "check the free disk space")
        return last_words(b"".join(output))

    def _shell(self, command: str, on_line: Callable[[bytes], None]) -> int:
        mark = secrets.token_hex(8)
        # The pipe is there because a serial port can't be opened twice, as /dev/stderr would.
        script = f"{{ {command} < /dev/null; printf '\\n{mark} %s\\n' $?; }} 2>&1 | cat\n"
        try:
            self._port.sendall(os.fsencode(script))
            while line := self._lines.readline(1 << 16):
                if end := re.fullmatch(rf"{mark} (\d+)\n".encode(), line):
                    return int(end[1])
                on_line(line)
        except (ConnectionError, TimeoutError):
            pass  # The console says more than the socket can.
        why = last_words((self._folder / "console").read_bytes()[-4096:], 3)
        raise ImageError(f"The build's machine stopped ({why})", "check the host's free memory and disk")


def _from_mailbox(size: int) -> str:
    """A command that prints what the host wrote. busybox's tar would read on to the end of the disk."""
    return f"blockdev --flushbufs /mailbox; dd if=/mailbox bs=1M count={size} iflag=count_bytes status=none"


def _listen(folder: Path) -> socket.socket:
    # A socket's path holds 107 bytes at most, so it is bound by way of the folder's descriptor.
    fd = os.open(folder, os.O_PATH)
    try:
        return socket.create_server(f"/proc/self/fd/{fd}/proxy", family=socket.AF_UNIX)
    finally:
        os.close(fd)


def _start(folder: Path, linux: Linux, port: socket.socket, *, use_kvm: bool) -> subprocess.Popen[bytes]:
    program = require("qemu-system-x86_64", "QEMU", "Building an image without bubblewrap")
    files = {f"{number:02}.ko": module.read_bytes() for number, module in enumerate(linux.modules)}
    files |= {"init": _INIT.encode(), "busybox": linux.busybox.read_bytes()}
    (folder / "initramfs").write_bytes(cpio.of_programs(files))
    (folder / "forward.py").write_text(_FORWARD)
    line = "console=ttyS0 quiet panic=-1 reboot=t"
    if use_kvm:
        engine = ["-accel", "kvm", "-cpu", microvm.KVM_CPU, "-smp", str(min(os.cpu_count() or 1, 8))]
    else:
        engine, line = emulation.options(1, emulation.cpu_for()), f"{line} {emulation.linux_options()}"
    memory = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 >> 20, 4096)
    python = os.path.realpath(sys.executable)
    forward = f"{shlex.quote(python)} -IS forward.py".replace(",", ",,")
    argv = [require("setpriv", "util-linux", "Building an image"), "--pdeathsig", "KILL"]
    if landlock.is_usable():
        read = [*landlock.program_files(program), str(linux.vmlinux), python, f"{sys.base_prefix}/lib"]
        seccomp = vmm_filter.program(namespaces=False, sockets=True)
        argv += landlock.command(read=read, write=[str(folder), *["/dev/kvm"] * use_kvm], seccomp=seccomp)
    argv += [program, *engine]
    argv += ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"]
    argv += ["-machine", microvm.MACHINE, "-m", f"{memory}M"]
    argv += ["-sandbox", "on", "-kernel", str(linux.vmlinux), "-initrd", "initramfs", "-append", line]
    for disk in ("mailbox", "scratch"):
        argv += ["-drive", f"id={disk},file={disk},format=raw,if=none,cache=unsafe"]
        argv += ["-device", f"virtio-blk-device,drive={disk},serial={disk}"]
    argv += ["-chardev", f"socket,id=port,fd={port.fileno()}", "-device", "virtio-serial-device"]
    argv += ["-device", "virtserialport,chardev=port,nr=1", "-device", "virtio-net-device,netdev=net"]
    argv += ["-netdev", f"user,id=net,restrict=on,ipv6=off,guestfwd=tcp:{Vm.proxy}-cmd:{forward}"]
    env = {key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in os.environ}
    with (folder / "console").open("wb") as log:
        return subprocess.Popen(
            argv,
            cwd=folder,
            env=env,
            pass_fds=[port.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
