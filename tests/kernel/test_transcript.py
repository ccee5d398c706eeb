from random import Random

from zeish_kernel.kernel import transcript
from zeish_kernel.kernel.message import Message


def kept(*messages):
    made = transcript.Transcript()
    for kind, content in messages:
        made.add(Message.new(kind, content))
    return made.summary()


def text(summary):
    return "".join(output["content"]["text"] for output in summary["outputs"])


def test_a_progress_bar_takes_no_room_and_a_flood_keeps_its_end(monkeypatch):
    monkeypatch.setattr(transcript, "MOST_BYTES", 100_000)
    bar = kept(*(("stream", {"name": "stderr", "text": f"\r{n}%"}) for n in range(50_000)))
    assert (text(bar), bar["cut"]) == ("49999%", False)
    random = Random(0)
    pieces = [f"{n}\n" * random.choice([1, 10, 1000, 60_000]) for n in range(300)]
    flood = kept(*(("stream", {"name": "stdout", "text": piece}) for piece in pieces))
    assert flood["cut"] and 0 < len(text(flood)) <= 100_000 and "".join(pieces).endswith(text(flood))


def test_a_display_is_kept_as_it_ended():
    def display(kind, name, value):
        return kind, {"data": {"text/plain": value}, "transient": {"display_id": name}}

    summary = kept(
        display("display_data", "gone", "a"),
        ("clear_output", {"wait": True}),
        display("display_data", "own", "b"),
        *(display("update_display_data", name, value) for value in "cd" for name in ("own", "earlier")),
        ("clear_output", {"wait": True}),
    )
    assert [(one["kind"], one["content"]["data"]["text/plain"]) for one in summary["outputs"]] == [
        ("display_data", "d"),
        ("update_display_data", "d"),
    ]
