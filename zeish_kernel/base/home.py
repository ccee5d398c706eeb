"""Where all state lives: the private folder that `ZEISH_HOME` names."""

import os
from pathlib import Path

from zeish_kernel.errors import HostError


class Home:
    """A state folder. Its parts share one filesystem, so files move between them by rename or link."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        path = path or os.environ.get("ZEISH_HOME")
        if not path:
            import platformdirs

            path = platformdirs.user_data_dir("zeish")
        self.path = Path(os.path.expanduser(path)).absolute()

    def folder(self, *parts: str) -> Path:
        """A folder inside, made if it is missing. Each level that is made is private to this user."""
        path = self.path.joinpath(*parts)
        if not path.is_dir():
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                for depth in range(len(parts) + 1):
                    self.path.joinpath(*parts[:depth]).mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                raise HostError(
                    f"Can't create {path} ({error.strerror})", "set ZEISH_HOME to a folder that you can write"
                ) from error
        return path
