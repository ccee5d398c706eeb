"""Sends the files of a disk that this machine was booted beside, not on."""

from __future__ import annotations

import os
import stat

from zeish_guest import local
from zeish_guest.sandboxd.calls import Call, service

_UPPER = f"{local.RUN}/disk/upper"
_CHUNK = 1 << 18


@service("rescue.files")
def files(call: Call) -> None:
    for folder, _, names in os.walk(_UPPER):
        for name in names:
            path = os.path.join(folder, name)
            if stat.S_ISREG(os.lstat(path).st_mode):
                shown = os.fsencode(os.path.relpath(path, _UPPER)).decode(errors="backslashreplace")
                with open(path, "rb") as file:
                    call.send({"path": shown}, file.read(_CHUNK))
                    while chunk := file.read(_CHUNK):
                        call.send({}, chunk)
