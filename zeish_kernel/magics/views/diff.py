"""What `%diff` shows."""

from zeish_kernel.inspection.differences import Differences
from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle

_COLOURS = {"added": markup.GOOD, "removed": markup.BAD, "changed": markup.ACCENT}


def bundle(found: Differences, since: str, until: str) -> Bundle:
    plain, rich = [], []
    for kind, changes in (("variable", found.variables), ("file", found.files), ("package", found.packages)):
        for change in changes:
            name, detail = markup.one_line(change.name, 200), markup.one_line(change.detail, 160)
            plain.append([kind, change.verb, name, detail])
            verb = markup.badge(change.verb, _COLOURS[change.verb])
            rich.append(
                [
                    markup.span(kind, markup.MUTED),
                    verb,
                    markup.span(name, markup.MONO),
                    markup.span(detail, markup.MUTED),
                ]
            )
    head = markup.line("From", f"{since} to {until}", "" if plain else "no variable, file or package differs")
    notes = [markup.one_line(note, 500) for note in found.notes]
    footer = "".join(
        f'<div class="{markup.NO_MATH}">{markup.span(note, markup.MUTED)}</div>' for note in notes
    )
    return {
        "text/plain": "\n".join(filter(None, [head["text/plain"], markup.text_table(plain), *notes])),
        "text/html": head["text/html"] + (markup.html_table((), rich) if rich else "") + footer,
    }
