import contextlib
import os

from zeish_guest import linux


def test_a_closed_one_leaves_the_next_owner_of_its_descriptor_alone():
    inotify, (output, writer) = linux.Inotify(), os.pipe()
    number = inotify.fileno()
    inotify.close()
    os.dup2(output, number)
    os.write(writer, b"output")
    assert not inotify.has_events()
    with contextlib.suppress(OSError):
        inotify.discard_events()
    inotify.close()
    assert os.read(number, 100) == b"output"
    for fd in (number, output, writer):
        os.close(fd)
