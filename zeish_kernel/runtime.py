"""What all the machines of one session share: its settings, its store and its way to tell the user something."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakSet

from zeish_kernel.base import own_authority, time_zone
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress, quiet
from zeish_kernel.images.projects import Project
from zeish_kernel.settings import Settings
from zeish_kernel.store.allowance import Allowance
from zeish_kernel.store.store import Store

# What describes the frontend or the user's locale, and is no secret.
_PASSED = ("TZ", "JPY_SESSION_NAME")
# What jupyter_client or ipykernel's launcher would have set, so that shell commands act as they do locally.
_FIXED = {"PYDEVD_USE_FRAME_EVAL": "NO"}
_MOST_USES = 200


@dataclass
class Runtime:
    store: Store
    settings: Settings
    folder: Path
    """Where the kernel was started on the host."""
    notebook: Path | None = None
    label: str = ""
    """What `zeish ps` calls this kernel."""
    progress: Progress = quiet
    notices: list[str] = field(default_factory=list)
    """Sentences for the user, shown with the next cell."""
    project: Project | None = None
    """A local notebook's, which may have kept packages."""
    networks: WeakSet[Any] = field(default_factory=WeakSet)
    """Those of its machines, with the ones that are starting and the clones. A change of policy reaches all."""
    identity: str = field(default_factory=lambda: os.urandom(16).hex())
    """Its machines' ids follow from this."""
    secret_uses: dict[str, float] = field(default_factory=dict)
    """Which secret went to which host, and when it last did."""
    allowance: Allowance = field(default_factory=Allowance)

    @property
    def home(self) -> Home:
        return self.store.home

    def image(self) -> str:
        """The name of the one that a new machine gets."""
        if self.project and self.project.kept(self.settings.image):
            return self.project.kept_image
        return self.settings.image

    @property
    def may_keep(self) -> bool:
        """Whether a guest may have packages built in. That must give their code no more network than its own."""
        return bool(self.project) and self.settings.magics and "internet" in self.settings.network

    def notify(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def guest_env(self) -> dict[str, str]:
        """The only variables that enter the guest."""
        env = dict(_FIXED)
        if zone := time_zone.of_host():
            env["TZ"] = zone.tz
        env |= {name: os.environ[name] for name in _PASSED if name in os.environ}
        return env | self.settings.variables()

    def authority(self) -> str:
        """The one that its guests trust for the hosts of their secrets, with its key. This blocks."""
        return own_authority.load(self.home)

    def note_use(self, names: Iterable[str], place: str) -> None:
        for use in (f"{name} went to {place}" for name in names):
            self.secret_uses.pop(use, None)
            self.secret_uses[use] = time.time()
            if len(self.secret_uses) > _MOST_USES:
                del self.secret_uses[next(iter(self.secret_uses))]
