"""Words for where a notebook's last kernel ended."""

from html import escape

from zeish_kernel.kernel.resuming import LeftOff, Resumed
from zeish_kernel.magics.views import markup, steps
from zeish_kernel.magics.views.markup import Bundle


def where(left_off: LeftOff) -> str:
    step = left_off.step
    return f"after {steps.label(step)}" if step and not step.is_start else f"at {steps.state(step)}"


def offer(left_off: LeftOff) -> str:
    if not left_off.place:
        return f"{left_off.gone().cause}."
    return (
        f"%resume continues where this notebook's last kernel left off ({left_off.when}), {where(left_off)}"
    )


def sentence(resumed: Resumed) -> str:
    return f"Continued from {resumed.left_off.when}, {where(resumed.left_off)}. {resumed.caveat}".strip()


def bundle(resumed: Resumed, took: str) -> Bundle:
    detail = took + ", %redo returns" * resumed.can_redo
    head = markup.line("Continued", f"from {resumed.left_off.when}, {where(resumed.left_off)}", detail)
    return {
        "text/plain": f"{head['text/plain']}\n{resumed.caveat}".strip(),
        "text/html": f'{head["text/html"]}<div class="{markup.NO_MATH}">{escape(resumed.caveat)}</div>',
    }
