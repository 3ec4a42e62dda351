"""Whether the user's code would catch a timeout that is raised where it stands, and go on."""

import ast
import functools
import linecache
import re
from types import FrameType

from ddpkit.rank import frames

_TAKES_TIMEOUTS = re.compile(r"\b(BaseException|Exception|RuntimeError|Dist(Backend)?Error)\b")


def would_catch_timeout(frame: FrameType | None) -> bool:
    return any(
        each.f_lineno in _protected_lines(file)
        for each in frames.cell_frames(frame)
        if not frames.is_library(file := each.f_code.co_filename)
    )


@functools.cache
def _protected_lines(file: str) -> set[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it has been edited since it was imported
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try | ast.With) and _swallows_timeouts(node):
            lines.update(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return lines


def _swallows_timeouts(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        managers = (ast.unparse(item.context_expr) for item in node.items)
        return any("suppress(" in text and _TAKES_TIMEOUTS.search(text) for text in managers)
    for handler in node.handlers:
        if handler.type is None or _TAKES_TIMEOUTS.search(ast.unparse(handler.type)):
            return not isinstance(handler.body[-1], ast.Raise)
    return False
