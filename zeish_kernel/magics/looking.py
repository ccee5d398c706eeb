"""Guesses from its text whether a cell only looked at values. It decides a hint, and never what is undone."""

from __future__ import annotations

import ast
import re
import warnings

from zeish_kernel.kernel.steps import Step

_LONGEST = 2000
_FUNCTIONS = {
    "print",
    "display",
    "len",
    "type",
    "repr",
    "str",
    "dir",
    "help",
    "isinstance",
    "sorted",
    "round",
}
_METHODS = {
    *(
        "head",
        "tail",
        "describe",
        "info",
        "keys",
        "values",
        "items",
        "exists",
        "value_counts",
        "unique",
        "nunique",
    ),
    *("sum", "mean", "min", "max", "count", "isna", "isnull", "tolist", "listdir", "getcwd"),
}
_COMMAND = re.compile(r"[!%]?(ls|pwd|cat|head|whos?)( +[\w./*~-]+)*|[\w.]+\?\??|\?\??[\w.]+")


def _is_harmless(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name in _FUNCTIONS
        case ast.Call(func=ast.Attribute(attr=name)):
            return name in _METHODS
        case ast.Call() | ast.NamedExpr() | ast.Await():
            return False
    return isinstance(node, ast.Expr) or not isinstance(node, ast.stmt)


def only_looks(step: Step) -> bool:
    if step.kind != "cell" or step.outcome == "stopped" or len(step.code) > _LONGEST:
        return False
    code = "\n".join(line for line in step.code.splitlines() if not _COMMAND.fullmatch(line.strip()))
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(map(_is_harmless, ast.walk(ast.parse(code))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
