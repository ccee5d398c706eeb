"""Who owns each file."""

import os

Owners = dict[tuple[int, int], tuple[int, int]]
"""The uid and gid by device and inode. What isn't listed is root's."""


def owner_of(owners: Owners, file: os.stat_result) -> tuple[int, int]:
    return owners.get((file.st_dev, file.st_ino), (0, 0))


def record(owners: Owners, file: os.stat_result, uid: int, gid: int) -> None:
    if uid or gid:
        owners[file.st_dev, file.st_ino] = uid, gid
    else:
        owners.pop((file.st_dev, file.st_ino), None)
