"""The nested host: an emulated x86 host with SVM, where the real VMMs run without hardware KVM."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = CHECKOUT / ".cache" / "nested"
# A second worktree may share a venv whose editable install points at the first.
PYTHONPATH = ":".join(str(CHECKOUT / folder) for folder in ("", "guest", "provisioner", "tests"))
