"""Tells the variables that hold keys from the rest, and knows where the usual ones go."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.errors import HostError

HOSTS = {
    "ANTHROPIC_API_KEY": ["api.anthropic.com"],
    "CO_API_KEY": ["api.cohere.com"],
    "COHERE_API_KEY": ["api.cohere.com"],
    "DEEPSEEK_API_KEY": ["api.deepseek.com"],
    "GEMINI_API_KEY": ["generativelanguage.googleapis.com"],
    "GH_TOKEN": ["api.github.com", "github.com"],
    "GITHUB_TOKEN": ["api.github.com", "github.com"],
    "GITLAB_TOKEN": ["gitlab.com"],
    "GROQ_API_KEY": ["api.groq.com"],
    "HF_TOKEN": ["huggingface.co", "router.huggingface.co"],
    "MISTRAL_API_KEY": ["api.mistral.ai"],
    "OPENAI_API_KEY": ["api.openai.com"],
    "OPENROUTER_API_KEY": ["openrouter.ai"],
    "REPLICATE_API_TOKEN": ["api.replicate.com"],
    "STRIPE_API_KEY": ["api.stripe.com"],
    "XAI_API_KEY": ["api.x.ai"],
}


def is_key(name: str, value: str) -> bool:
    """A short value, or a path, would be found in any machine."""
    return (
        bool(re.search(r"(^|_)(API)?(KEY|TOKEN|SECRET|PASSWORD)$", name))
        and len(value) >= 12
        and value[0] != "/"
    )


def hint(names: Iterable[str], folder: Path, say: Callable[[str], None]) -> None:
    """Once for each key that enters a machine from this folder."""
    for name in HOSTS.keys() & set(names):
        with contextlib.suppress(OSError, HostError):
            mark = sha256(ascii((name, str(folder))).encode()).hexdigest()[:16]
            (Home().folder("cache") / f"hinted-{mark}").touch(exist_ok=False)
            say(
                f"{name} enters the machine, and so its snapshots. To keep it on the host, "
                f"list it in `secrets`, with the hosts {json.dumps(HOSTS[name])}."
            )
