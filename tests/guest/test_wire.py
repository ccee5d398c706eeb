"""The link's protocol, with no I/O."""

import contextlib
from random import Random

import pytest

from zeish_guest import wire


class Pair:
    """Two ends, the bytes between them, and what each has read."""

    def __init__(self, epoch="one", guest=None):
        self.host, self.guest = wire.Link(host=True), guest or wire.Link(host=False)
        self.host.epoch = epoch
        self.opened = []
        self.reset()

    def reset(self):
        self.down, self.up = bytearray(), bytearray()
        for end in (self.host, self.guest):
            end.new_stream()
        self.host.hello({})

    def carry(self, down=1 << 30, up=1 << 30):
        """Move at most so many bytes each way. Returns how many moved."""
        self.down += self.host.outgoing()
        sent, self.down = bytes(self.down[:down]), self.down[down:]
        for kind, subject in self.guest.receive(sent):
            if kind == wire.HELLO:
                self.guest.hello({})
            elif kind == wire.PAUSE:
                self.guest.pause()
            elif kind == wire.OPEN:
                self.opened.append(subject)
        self.up += self.guest.outgoing()
        answered, self.up = bytes(self.up[:up]), self.up[up:]
        self.host.receive(answered)
        return len(sent) + len(answered)

    def settle(self):
        while self.carry():
            pass


def drain(channel):
    return [channel.take() for _ in range(len(channel.inbox))]


def test_a_stream_cut_at_any_byte_loses_and_repeats_nothing():
    for direction in ("down", "up"):
        for cut in range(330):
            pair = Pair()
            channel = pair.host.open("echo")
            for message in (b"one", b"", b"three"):
                channel.send(message)
            if direction == "up":
                pair.carry(up=0)
                for message in (b"a", b"bb", b"c" * 90):
                    pair.opened[0].send(message)
            pair.carry(**{direction: cut})
            pair.reset()
            pair.settle()
            assert len(pair.opened) == 1 and drain(pair.opened[0]) == [b"one", b"", b"three"]
            assert drain(channel) == ([b"a", b"bb", b"c" * 90] if direction == "up" else [])


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_survives_resets_and_pauses(seed):
    random, pair = Random(seed), Pair()
    ends = [pair.host.open(f"channel {n}") for n in range(3)]
    pair.settle()
    ends += pair.opened
    sent, received = [[] for _ in ends], [[] for _ in ends]
    for _ in range(300):
        action, n = random.random(), random.randrange(len(ends))
        if action < 0.3:
            size = random.choice([0, 1, 100, wire.MAX_FRAME, wire.MAX_FRAME + 1, random.randrange(700_000)])
            sent[n].append(random.randbytes(8) * (size // 8) + bytes(size % 8))
            ends[n].send(sent[n][-1])
        elif action < 0.5:
            received[n] += drain(ends[n])
        elif action < 0.55:
            pair.reset()
        elif action < 0.58:
            pair.host.pause()
            pair.settle()
            assert not pair.host.outgoing() and not pair.guest.outgoing()
            pair.host.hello({})
        else:
            pair.carry(random.randrange(400_000), random.randrange(400_000))
    while pair.carry() or any(end.inbox for end in ends):
        for n, end in enumerate(ends):
            received[n] += drain(end)
    assert received == sent[3:] + sent[:3]


def test_an_unread_channel_holds_up_no_other_and_takes_bounded_memory():
    pair = Pair()
    bulk, urgent = pair.host.open("bulk"), pair.host.open("urgent")
    for _ in range(200):
        bulk.send(bytes(50_000))
    pair.settle()
    urgent.send(b"interrupt")
    pair.carry()
    assert drain(pair.opened[1]) == [b"interrupt"]
    assert sum(map(len, pair.opened[0].inbox)) <= wire.WINDOW + 50_000 < bulk.backlog


def test_a_new_epoch_starts_clean():
    old = Pair()
    old.host.open("old")
    old.settle()
    old.opened[0].send(b"for the old host")
    new = Pair("two", old.guest)
    channel = new.host.open("new")
    new.settle()
    assert old.opened[0].closed and [opened.name for opened in new.opened] == ["new"] and not channel.inbox


def frame(kind, channel, number, body, ack=0):
    return wire.HEADER.pack(kind, channel, len(body), number, ack) + body


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        ([wire.HEADER.pack(wire.LAST, 1, 1 << 31, 1, 0)], "2147483648 bytes"),
        ([frame(99, 1, 1, b"")], "kind 99"),
        ([frame(wire.OPEN, 9, 1, b"mine")], "opened by the guest"),
        ([frame(wire.LAST, 1, 5, b"")], "frame 5 after frame 0"),
        ([frame(wire.ACK, 0, 0, b"", ack=77)], "never sent"),
        ([frame(wire.CREDIT, 1, 1, b"\xff" * 4)], "never sent"),
        ([frame(wire.HELLO, 0, 0, b"[" * 60_000)], "JSON object"),
        ([frame(wire.MORE, 1, 1, b"x")], "short frame"),
        ([frame(wire.LAST, 1, n, b"") for n in range(1, 9000)], "window"),
        ([frame(wire.MORE, 1, n, bytes(wire.MAX_FRAME)) for n in range(1, 20)], "window|more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_guest_that_breaks_the_rules_is_named(frames, complaint):
    pair = Pair()
    pair.host.open("small", limit=1 << 20)
    pair.settle()
    with pytest.raises(wire.ProtocolError, match=complaint):
        pair.host.receive(b"".join(frames))


@pytest.mark.parametrize("seed", range(10))
def test_mangled_bytes_raise_nothing_but_protocol_errors(seed):
    random, refused = Random(seed), 0
    for _ in range(200):
        pair = Pair()
        channel = pair.host.open("call")
        pair.carry(up=0)
        pair.opened[0].send(wire.encode({"answer": 42}, b"blob"))
        pair.opened[0].close({"kind": "Oops"})
        pair.carry(up=0)
        for _ in range(random.randint(1, 4)):
            pair.up[random.randrange(len(pair.up))] = random.randrange(256)
        refused += 1
        with contextlib.suppress(wire.ProtocolError):
            pair.host.receive(bytes(pair.up))
            for message in drain(channel):
                wire.decode(message)
            refused -= 1
    assert refused > 50
