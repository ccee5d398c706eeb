"""Keeps a guest's style sheets to its outputs. Loose in the page, they could disguise it or spell out its text."""

from collections.abc import Iterator
from typing import Any

SCOPE = "zeish-output"


def scoped(sheet: str) -> str:
    """The sheet's plain rules and `@media` blocks, fit to stand in a `<style>` element."""
    import tinycss2

    def rules(nodes: Any) -> Iterator[str]:
        for rule in tinycss2.parse_rule_list(nodes, skip_comments=True, skip_whitespace=True):
            if rule.type == "error" or rule.content is None or not _sound(rule.prelude + rule.content):
                continue
            if rule.type == "at-rule":
                if rule.lower_at_keyword == "media":
                    yield f"@media {tinycss2.serialize(rule.prelude)}{{{''.join(rules(rule.content))}}}"
            elif not any(
                token.type == "{} block" for token in rule.content
            ):  # a nested rule can leave its parent
                selectors = (
                    f":where(.{SCOPE}) {tinycss2.serialize(part).lstrip()}" for part in _split(rule.prelude)
                )
                yield f"{','.join(selectors)}{{{tinycss2.serialize(rule.content)}}}"

    try:
        return "".join(rules(sheet)).replace("<", r"\3c ")
    except RecursionError:
        return ""


def _sound(tokens: list[Any]) -> bool:
    """Broken tokens, such as an open string, may be read another way once they are written out again."""
    return all(
        token.type != "error"
        and token != "\\"
        and _sound(getattr(token, "content", None) or getattr(token, "arguments", []))
        for token in tokens
    )


def _split(prelude: list[Any]) -> list[list[Any]]:
    selectors: list[list[Any]] = [[]]
    for token in prelude:
        if token == ",":
            selectors.append([])
        else:
            selectors[-1].append(token)
    return selectors
