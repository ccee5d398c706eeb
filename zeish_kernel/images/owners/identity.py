"""The ids that a thread has, and Linux's rules for changing and using them."""

import errno
from typing import NamedTuple

KEEP = 0xFFFFFFFF
"""The id -1, which leaves one as it is."""


class Ids(NamedTuple):
    real: int = 0
    effective: int = 0
    saved: int = 0
    for_files: int = 0

    def set_three(self, privileged: bool, real: int, effective: int, saved: int) -> "Ids":
        if not privileged and not {real, effective, saved} <= {KEEP, *self[:3]}:
            raise OSError(errno.EPERM, "")
        new = [old if id == KEEP else id for id, old in zip((real, effective, saved), self[:3], strict=True)]
        return Ids(new[0], new[1], new[2], new[1])

    def set_two(self, privileged: bool, real: int, effective: int) -> "Ids":
        new = self.set_three(privileged, real, effective, KEEP)
        return (
            new._replace(saved=new.effective) if real != KEEP or effective not in (KEEP, self.real) else new
        )

    def set_one(self, privileged: bool, id: int) -> "Ids":
        return self.set_three(privileged, *((id, id, id) if privileged else (KEEP, id, KEEP)))


class Identity(NamedTuple):
    user: Ids = Ids()
    group: Ids = Ids()
    groups: tuple[int, ...] = ()
    keeps_capabilities: bool = False

    @property
    def may_change(self) -> bool:
        return self.user.effective == 0 or self.keeps_capabilities

    def is_in(self, gid: int) -> bool:
        return gid == self.group.for_files or gid in self.groups

    def may(self, wanted: int, mode: int, uid: int, gid: int) -> bool:
        """`wanted` has the bits of `os.access`."""
        shift = 6 if uid == self.user.for_files else 3 if self.is_in(gid) else 0
        return self.user.for_files == 0 or mode >> shift & wanted == wanted

    def as_real(self) -> "Identity":
        return self._replace(
            user=self.user._replace(for_files=self.user.real),
            group=self.group._replace(for_files=self.group.real),
        )

    def after_exec(self, uid: int | None, gid: int | None) -> "Identity":
        """The ids are those of a set-id program."""
        user = self.user.effective if uid is None else uid
        group = self.group.effective if gid is None else gid
        return Identity(
            Ids(self.user.real, user, user, user), Ids(self.group.real, group, group, group), self.groups
        )
