"""Small layers, images and servers for the tests, and the real tools that make them."""

import argparse
import contextlib
import io
import subprocess
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from zeish_kernel.cli import image


def entry(name, content=None, *, link=None, hard=None, **fields):
    """A file if it has content, a link if it has a target, and otherwise a folder."""
    info = tarfile.TarInfo(name)
    if content is not None:
        info.size = len(content)
    elif link or hard:
        info.type, info.linkname = (tarfile.SYMTYPE, link) if link else (tarfile.LNKTYPE, hard)
    else:
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def layer(path, *entries):
    with tarfile.open(path, "w") as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content or b""))
    return path


def tool(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def layout(folder, *layers, tag="v1", config=()):
    """An OCI layout made by umoci."""
    if not folder.exists():
        tool("umoci", "init", "--layout", folder)
    tool("umoci", "new", "--image", f"{folder}:{tag}")
    for each in layers:
        tool("umoci", "raw", "add-layer", "--image", f"{folder}:{tag}", each)
    if config:
        tool("umoci", "config", "--image", f"{folder}:{tag}", *config)
    return folder


def wheel(folder, name, *needs, version="1"):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    requires = "".join(f"Requires-Dist: {each}\n" for each in needs)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"NAME = {name!r}\n")
        info = f"{name}-{version}.dist-info"
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def zeish_image(*argv):
    parser = argparse.ArgumentParser()
    image.configure(parser)
    return image.run(parser.parse_args(list(map(str, argv))))


class Files(SimpleHTTPRequestHandler):
    def log_request(self, code="-", size="-"):
        self.server.paths.append(self.path)


@contextlib.contextmanager
def serving(folder, handler=Files):
    """An HTTP server on loopback, with its `url` and the `paths` that it was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
