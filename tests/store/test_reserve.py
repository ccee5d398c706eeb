"""The space that is held back for restoring on a full disk."""

import errno
import os

from zeish_kernel.store import gc


def test_a_reserve_that_found_no_room_is_taken_by_the_next_collection(store, monkeypatch):
    def fill_up(fd, start, size):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    reserve = store.folder / "reserve"
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fill_up)
        gc.collect(store)
    assert not reserve.exists()
    gc.collect(store)
    assert reserve.stat().st_blocks * 512 >= gc.RESERVE
