"""A guest that offers whatever a test says, for the host's rules."""

import contextlib

from zeish_kernel.base.tasks import Tasks
from zeish_kernel.link import Reply
from zeish_kernel.workspace.inbound import Inbound
from zeish_kernel.workspace.outbound import Outbound


class LyingGuest:
    """Offers `files`, each of which it says has `size` bytes, and sends `content` for each."""

    def __init__(self, files, size=1, content=b"x", **lists):
        self.tasks = Tasks()
        self._content = content
        self._answer = {"root": "/", "versions": {}, "failed": {}, "skipped": {}, **lists}
        self._answer["files"] = [[name, name, [size, 0, 0]] for name in files]

    async def call(self, *args, **options):
        return Reply(self._answer, [])

    def open(self, *args):
        return contextlib.nullcontext(self)

    async def send(self, args):
        self._asked = len(args["files"])

    async def __aiter__(self):
        yield Reply({"states": ["end"] * self._asked}, [self._content] * self._asked)


async def take(host_files, guest):
    said = []
    await Outbound(Inbound(host_files, guest, 0, move=True), said.append).changes()
    return "\n".join(said)


def files_under(folder):
    """Without links, and without what keeps git out of the output folder."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)) for path in files if path.name != ".gitignore"}
