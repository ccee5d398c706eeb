"""ADD from a URL. It gets no further than a step could."""

import hashlib
import socket
import stat
import time
from dataclasses import replace
from pathlib import Path

import httpx

from zeish_kernel.base import authorities
from zeish_kernel.base.addresses import without_login
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images import stopping
from zeish_kernel.images.build.proxy import Proxy
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.tree import Extent, Node
from zeish_kernel.indexes.host import HostIndexes


def fetch(url: str, checksum: str | None, file: Path, host: HostIndexes, progress: Progress) -> Node:
    # Other users can reach the proxy's port, so it serves no index that has a login.
    proxy = Proxy(
        replace(host, indexes=tuple(each for each in host.indexes if not each.is_guarded)), progress
    )
    digest = hashlib.sha256()
    try:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            proxy.serve(listener),
            httpx.Client(
                proxy=f"http://127.0.0.1:{listener.getsockname()[1]}",
                verify=authorities.context(host.authorities()),
                trust_env=False,
                follow_redirects=True,
                timeout=60,
            ) as client,
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
            file.open("wb") as out,
        ):
            if not response.is_success:
                raise httpx.HTTPError(f"status {response.status_code}")
            for chunk in response.iter_raw():
                stopping.check()
                digest.update(chunk)
                out.write(chunk)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ImageError(
            f"Can't download {last_words(without_login(url))} ({last_words(str(error))})",
            "check the URL, which must be public or one of the host's package mirrors",
        ) from None
    if checksum not in (None, found := f"sha256:{digest.hexdigest()}"):
        raise ImageError(f"The download has the checksum {found}", "check the URL and --checksum")
    return Node(stat.S_IFREG, 0o600, mtime=int(time.time()), content=Extent(file, 0, file.stat().st_size))
