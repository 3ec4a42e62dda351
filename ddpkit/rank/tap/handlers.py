"""Whether the program would catch a timeout that is raised where it stands, and go on."""

import ast
import functools
import linecache
import re
from types import FrameType

from ddpkit.rank import frames
from ddpkit.trace.internals import C10D_FILE
from ddpkit.trace.magics import as_python

_TAKES_TIMEOUTS = re.compile(r"\b(BaseException|Exception|RuntimeError|Dist(Backend)?Error)\b")
_SWALLOWS = re.compile(r"suppress|raises", re.IGNORECASE)  # in a context manager's name


def would_catch_timeout(frame: FrameType | None) -> bool:
    return any(
        _swallows_timeouts(block, each)
        for each in frames.cell_frames(frame)
        if not frames.is_own(file := each.f_code.co_filename) and not file.endswith(C10D_FILE)
        for block in _blocks_around(file, each.f_lineno)
    )


@functools.cache
def _blocks_around(file: str, line: int) -> list[ast.Try | ast.With]:
    return [
        block
        for block in _blocks(file)
        if block.body[0].lineno <= line <= (block.body[-1].end_lineno or 0)
    ]


@functools.cache
def _blocks(file: str) -> list[ast.Try | ast.With]:
    try:
        tree = ast.parse(as_python("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):  # it has been edited since it was imported
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With)]


def _swallows_timeouts(block: ast.Try | ast.With, frame: FrameType) -> bool:
    if isinstance(block, ast.With):
        return any(_is_swallowing(item.context_expr, frame) for item in block.items)
    for handler in block.handlers:
        if handler.type is None or _TAKES_TIMEOUTS.search(ast.unparse(handler.type)):
            return not isinstance(handler.body[-1], ast.Raise)
    return False


def _is_swallowing(manager: ast.expr, frame: FrameType) -> bool:
    if isinstance(manager, ast.Name):
        return bool(_SWALLOWS.search(type(frame.f_locals.get(manager.id)).__name__))
    named = isinstance(manager, ast.Call) and _SWALLOWS.search(ast.unparse(manager.func))
    return bool(named and _TAKES_TIMEOUTS.search(ast.unparse(manager)))
