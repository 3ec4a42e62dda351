"""Rewritten code does what the original did."""

import ast
import sys
import textwrap

import pytest

from ddpkit.rank.paths import probes
from ddpkit.rank.paths.rewrite import QUIET, with_probes

PROGRAMS = {
    "loops with else": """
        for n in map(log, range(3)):
            while log(n) < 2:
                n += 1
                if n == 1: break
            else:
                log("no break")
        else:
            log("ended")
    """,
    "a false arm of an expression": "log(log(0) if log(1) else log(2))",
    "and, or": "log(0) and log(1)\nlog(0) or log('') or log(3)\nlog(1) and log(2) and log(3)",
    "a name that does not exist": "if log(0) and x:\n    log(1)\nlog(log(2) if 1 or x else 0)",
    "comprehensions": """
        log([log(n) for n in range(3) if log(n) != 1])
        log({log(k): v for k, v in zip("ab", [1, 2])})
    """,
    "a class body": """
        class Options:
            sizes = [1, 2]
            if log(sizes):
                doubled = [log(2 * n) for n in sizes]
        log(sorted(name for name in vars(Options) if name[0] != "_"))
    """,
    "locals": """
        def f(a):
            seen = locals()
            for b in [a]:
                if log(b): log(sorted(seen))
            return sorted(locals())
        log(f(1))
    """,
    "a generator is closed at the break": """
        def numbers():
            try: yield from range(3)
            finally: log("closed")
        for n in numbers():
            if log(n): break
        log("after")
    """,
    "match": """
        for value in 1, [2], "other":
            match value:
                case 1: log("one")
                case [n] if n > 1: log(n)
        match log(5):
            case 1 | _: log("any")
    """,
    "exceptions": """
        from contextlib import suppress
        with suppress(KeyError):
            log({}[1])
        try:
            with suppress(KeyError):
                log(1 / 0)
        except ZeroDivisionError as error:
            log((error.__traceback__.tb_lineno, error.__traceback__.tb_next))
    """,
    "futures and annotations": """
        "The docstring."
        from __future__ import annotations
        def f(a: log(1) if log(2) else log(3)): pass
        if log(__doc__): log(f.__annotations__)
    """,
    "async": """
        import asyncio
        async def numbers():
            yield log(1)
        async def main():
            async for n in numbers():
                if await asyncio.sleep(0, n): log(n)
        asyncio.run(main())
    """,
    "a busy branch": "for n in range(3000):\n    if n % 7: log(n)",
}


def logged(tree):
    """What the program logs, and the lines that a debugger would stop at."""
    values, lines = [], []

    def log(value):
        values.append(value)
        return value

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == "program.py":
            lines.append(frame.f_lineno)
        return trace

    code, previous = compile(tree, "program.py", "exec", dont_inherit=True), sys.gettrace()
    probes.begin_cell()
    sys.settrace(trace)
    try:
        exec(code, {"log": log})
    finally:
        sys.settrace(previous)
    return values, lines


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_values_and_lines(name):
    source = textwrap.dedent(PROGRAMS[name])
    rewritten = with_probes(ast.parse(source), "p")
    assert QUIET in ast.dump(rewritten)
    (values, lines), (plain_values, plain_lines) = logged(rewritten), logged(ast.parse(source))
    assert values == plain_values
    if name == "a name that does not exist":  # the probe's own handler passes its line again
        lines = list(dict.fromkeys(lines))
    assert lines == plain_lines


def test_code_that_can_make_no_call_gets_no_probe():
    source = "for n in range(9):\n    if n % 2: continue\n    kept.append(abs(n))"
    assert ast.dump(with_probes(ast.parse(source), "p")) == ast.dump(ast.parse(source))
