"""A home of a test's own, to damage or to fill, that needs no image or template built."""

import shutil

from zeish_kernel.base.home import Home
from zeish_kernel.images import catalog
from zeish_kernel.store import memory_files, transfer
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store


def copy_images(source: Home, path) -> Home:
    home = Home(path)
    home.folder("images")
    for part in ("images/names", "images/files"):
        shutil.copytree(source.path / part, home.path / part, ignore=lambda _, names: _others(source, names))
    for part in ("linux", "firecracker", "probe"):
        if (source.path / part).exists():
            shutil.copytree(source.path / part, home.path / part, ignore=shutil.ignore_patterns("package"))
    catalog.announce_older_default(home)  # a copy is no older
    return home


def copy_home(source: Home, template_id: str, path) -> Home:
    home = copy_images(source, path)
    with Store(source) as ours, Store(home) as theirs:
        query = "SELECT name FROM refs WHERE kind = 'template' AND node = ?"
        ((key,),) = ours.db.connection.execute(query, (template_id,))
        sender = transfer.Sender(ours, template_id)
        receiver = transfer.Receiver(theirs, sender.offer)
        for piece in map(sender.piece, receiver.lacks()):
            receiver.expect(piece)
            for offset in range(0, piece.size, transfer.CHUNK):
                receiver.write(piece.id, offset, sender.read(piece.id, offset))
        memory_files.prepare(theirs, receiver.commit([Ref("", "template", key)]))
        sender.close()
        theirs.sync()
    return home


def _others(source, names):
    wanted = ("default", catalog.find(source, "default").id)
    return [name for name in names if name.partition(".")[0] not in wanted]
