"""A virtual screen with a window manager. It starts at its first use, and lives in the guest's memory."""

from __future__ import annotations

import functools
import os
import shutil
import struct
import subprocess
import threading
import time
import zlib
from typing import Any

from zeish_guest.sandboxd import processes
from zeish_guest.sandboxd.calls import Call, Refused, service
from zeish_guest.sandboxd.cgroups import Cgroup

_DISPLAY = ":0"
_FOLDER = "/dev/shm/zeish-desktop"
_starting = threading.Lock()
_programs: list[subprocess.Popen[bytes]] = []


@functools.cache
def _cgroup() -> Cgroup:
    return Cgroup.new("desktop")


def _run(*argv: str) -> str:
    process = processes.spawn(argv, _cgroup(), cwd="/", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, said = process.communicate()
    if process.returncode or b"No such key name" in said:
        raise Refused(f"{argv[0]} said: {said.decode(errors='replace').strip()[:300]}", "ValueError")
    return out.decode(errors="replace")


def _launch(*argv: str, stdout: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    _programs.append(processes.spawn(argv, _cgroup(), cwd="/", stdout=stdout, stderr=subprocess.DEVNULL))
    return _programs[-1]


def _ensure(width: int = 1024, height: int = 768) -> None:
    with _starting:
        if _programs and _programs[0].poll() is None:
            return
        if not all(shutil.which(name, path="/usr/bin:/usr/local/bin") for name in ("Xvfb", "openbox")):
            raise Refused(
                'This image has no desktop: create the sandbox with template="desktop".', "ValueError"
            )
        _programs.clear()
        processes.make_folder(_FOLDER)
        processes.defaults.image_env["DISPLAY"] = _DISPLAY
        screen = "-screen", "0", f"{width}x{height}x24", "-fbdir", _FOLDER, "-s", "0"
        options = "-nolisten", "tcp", "-noreset", "-extension", "GLX", "-displayfd", "1"
        server = _launch("Xvfb", _DISPLAY, *screen, *options, stdout=subprocess.PIPE)
        if not (server.stdout and server.stdout.readline()):
            raise Refused("Xvfb ended as it started: run `Xvfb :0` as a command to see why.")
        # A window that opens while openbox is still starting can stay unmapped.
        ready = f"{_FOLDER}/ready-{server.pid}"
        manager = _launch("openbox", "--startup", f"touch {ready}")
        while not os.path.exists(ready):
            if manager.poll() is not None:
                raise Refused("openbox ended as it started: run it as a command to see why.")
            time.sleep(0.1)


@service("desktop.start")
def start(call: Call) -> dict[str, Any]:
    _ensure(call.args["width"], call.args["height"])
    width, height = map(int, _run("xdotool", "getdisplaygeometry").split())
    place = dict(line.split("=") for line in _run("xdotool", "getmouselocation", "--shell").split())
    return {"width": width, "height": height, "x": int(place["X"]), "y": int(place["Y"])}


@service("desktop.input")
def send_input(call: Call) -> dict[str, Any]:
    """`words` are xdotool's arguments."""
    _ensure()
    _run("xdotool", *call.args["words"])
    return {}


def _png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack("!I", len(data)) + kind + data + struct.pack("!I", zlib.crc32(kind + data))


@service("desktop.screenshot")
def screenshot(call: Call) -> None:
    """Xvfb keeps its screen as an XWD file: a header, a colour map, and rows of blue, green, red, unused."""
    _ensure()
    with open(f"{_FOLDER}/Xvfb_screen0", "rb") as file:
        dump = file.read()
    header = struct.unpack_from("!25I", dump)
    width, height, start = header[4], header[5], header[0] + 12 * header[19]
    pixels, rgb = dump[start : start + 4 * width * height], bytearray(3 * width * height)
    for colour in range(3):
        rgb[colour::3] = pixels[2 - colour :: 4]
    rows = b"".join(b"\0" + rgb[at : at + 3 * width] for at in range(0, len(rgb), 3 * width))
    shape = struct.pack("!IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = (b"IHDR", shape), (b"IDAT", zlib.compress(rows, 3)), (b"IEND", b"")
    call.send({}, b"\x89PNG\r\n\x1a\n" + b"".join(_png_chunk(*chunk) for chunk in chunks))
