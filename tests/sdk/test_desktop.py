import io

import pytest
from PIL import Image
from server.running import until

from zeish_kernel import InvalidArgumentException, Sandbox

pytestmark = pytest.mark.full


def colour(box):
    return Image.open(io.BytesIO(box.desktop.screenshot())).getpixel((200, 120))


@pytest.mark.timeout(1800)  # it may have to build the image
def test_a_fork_carries_an_open_window_along(where):
    with Sandbox.create("desktop", timeout=0, preload=False) as box:
        box.commands.run("xterm -bg '#2040c0' -geometry 60x20+0+0 -e sh", background=True)
        until(lambda: colour(box) == (0x20, 0x40, 0xC0))
        box.desktop.click(200, 100)
        box.desktop.type("echo '-a $b' ")
        with box.fork()[0] as clone:
            assert colour(clone) == (0x20, 0x40, 0xC0)
            clone.desktop.type("> typed")
            clone.desktop.key("enter")
            until(lambda: clone.files.exists("typed") and clone.files.read("typed") == "-a $b\n")
        assert not box.files.exists("typed")

        box.commands.run("xev -geometry 200x200+600+400 -event button > events", background=True)
        box.commands.run("xdotool search --sync --onlyvisible --name 'Event Tester'", timeout=0)
        box.desktop.move(700, 500)
        screen = box.desktop.start()
        assert (screen.width, screen.height, screen.x, screen.y) == (1024, 768, 700, 500)
        box.desktop.click(button="right")
        box.desktop.scroll("down", 2)
        until(lambda: all(f"button {number}," in box.files.read("events") for number in (3, 5)))
        with pytest.raises(InvalidArgumentException, match="No such key"):
            box.desktop.key("nokey")


def test_an_image_with_no_desktop_says_so(box):
    with pytest.raises(InvalidArgumentException, match='template="desktop"'):
        box.desktop.screenshot()
