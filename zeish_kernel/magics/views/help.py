"""What `%zeish` shows."""

from html import escape

from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle

INTRODUCTION = (
    "This kernel is a whole machine, which can be saved, rewound and cloned with its files and processes."
)
MAGICS = (
    ("%undo [N]", "goes back to before the last cell, or the last N"),
    ("%undo --to N", "goes back to before the cell In [N]"),
    ("%redo", "returns to where %undo left"),
    ("%diff [A [B]]", "shows what the last cell changed, or how two snapshots differ"),
    ("%recover NAME...", "brings variables back from before the last cell, or --from a snapshot"),
    ("%recover --all", "brings all variables from the last Python, as on a bigger machine"),
    ("%resume", "continues from where this notebook's last kernel ended"),
    ("%snapshot [NAME]", "saves the machine under a name"),
    ("%restore NAME", "goes to a snapshot"),
    ("%snapshots [rm NAME]", "draws the snapshots, or removes one"),
    ("%autosnapshot [MODE]", "when snapshots for %undo are taken: auto, idle, every or off"),
    ("%%fork VAR in EXPR", "runs the cell in one clone for each item"),
    ("%vm [reset | keep]", "describes the machine, swaps it for a fresh one, or keeps its packages"),
    ("%secrets", "lists the keys that stay on the host, and the hosts that get each"),
    ("%forward PORT", "gives a link to a web server in the machine"),
    ("%changes [--diff]", "lists the changes to the project that are held for you"),
    ("%upload PATH", "copies a file of the project in"),
    ("%download PATH", "copies a file of the machine out"),
)
_MORE = "Add ? to a magic's name for its options, as in %undo?"


def bundle() -> Bundle:
    rows = [[markup.span(usage, f"{markup.MONO};white-space:nowrap"), escape(text)] for usage, text in MAGICS]
    return {
        "text/plain": f"{INTRODUCTION}\n\n{markup.text_table(MAGICS)}\n\n{_MORE}",
        "text/html": f"<div>{INTRODUCTION}</div>{markup.html_table((), rows)}{markup.span(_MORE, markup.MUTED)}",
    }
