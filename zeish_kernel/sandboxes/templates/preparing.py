"""Makes an image of a pulled layout. It is a program, so that a hostile one costs the server no memory and no time.

Its arguments are a folder with `layout` and `home` in it, and the entries of `network`. That home is its own, so
it shares no cache with the operator's builds. It prints one JSON object a line.
"""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.errors import ZeishError
from zeish_kernel.images.build import builder, proxy
from zeish_kernel.images.build.recipes import Recipe
from zeish_kernel.network.judge import Judge
from zeish_kernel.network.policy import Policy

# E2B's ready commands use these. An image that can't get them is still of use.
_TOOLS = """\
for each in sudo bash curl ss pgrep; do command -v $each > /dev/null || missing=1; done
[ -n "$missing" ] || exit 0
set -- sudo bash curl ca-certificates
if command -v apt-get; then
    apt-get update && apt-get install --yes --no-install-recommends "$@" iproute2 procps; apt-get clean
elif command -v apk; then apk add --no-cache "$@" iproute2 procps
elif command -v pacman; then pacman -Sy --noconfirm --needed "$@" iproute2 procps-ng
else "$(command -v dnf || echo microdnf)" install -y sudo iproute procps-ng
fi
exit 0
"""


def _tell(**facts: str) -> None:
    sys.stdout.write(json.dumps({name: text[:4000] for name, text in facts.items()}) + "\n")
    sys.stdout.flush()


def _progress(text: str) -> None:
    _tell(progress=re.sub(r"^Running `[^`]*`", "Adding tools", text))


def _end_with_the_server() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main(folder: str, *network: str) -> None:
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    if not (policy := Policy.parse(network)).internet:  # which admits all that a build's proxy does
        proxy.narrowed.set(Judge(policy).admit)
    # An image's id is the digest of its files, and its first record stands. So no two tenants' may be the same.
    unique = f"echo {os.urandom(16).hex()} > /etc/.zeish-pull"
    recipe = Recipe(f"oci:{Path(folder) / 'layout'}", run=(_TOOLS, unique))
    try:
        home = Home(Path(folder) / "home")
        _tell(image=builder.build(home, None, recipe, _progress, in_machine=True).id)
    except ZeishError as error:
        cure = "use an image with Python 3.10 or later, or one whose package mirrors the server can reach"
        _tell(cause=error.cause.replace(folder, ""), cure=cure)


if __name__ == "__main__":
    main(*sys.argv[1:])
