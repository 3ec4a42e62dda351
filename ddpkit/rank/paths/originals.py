"""The code that Python would have compiled, for a piece of code that has probes."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

_texts: dict[str, dict[str, str]] = {}  # by file, and by the prefix of their probes' keys


def remember(file: str, prefix: str, text: str) -> None:
    _texts.setdefault(file, {})[prefix] = text


def without_probes(code: CodeType) -> CodeType:
    """Code that has none is its own original. So is code that the program has rewritten since."""
    texts = _texts.get(code.co_filename)
    if not texts:
        return code
    constants = (value for each in nested(code) for value in each.co_consts if type(value) is str)
    prefixes = (constant.partition("_")[0] for constant in constants)
    if (prefix := next((each for each in prefixes if each in texts), None)) is None:
        return code
    return _compiled(code.co_filename, texts[prefix]).get(_identity(code), code)


@contextmanager
def unprobed(function: FunctionType) -> Iterator[None]:
    """Give the function its original code for a while."""
    probed = function.__code__
    if (original := without_probes(probed)) is probed:
        yield
        return
    function.__code__ = original
    try:
        yield
    finally:
        function.__code__ = probed


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested(constant)


@functools.cache
def _compiled(file: str, text: str) -> dict[object, CodeType]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the first compilation has given them
        module = compile(text, file, "exec", dont_inherit=True)
    return {_identity(code): code for code in nested(module)}


def _identity(code: CodeType) -> object:
    """Only lambdas can share a line, and those that do get no probes."""
    return code.co_name, code.co_firstlineno, code.co_flags, code.co_argcount, code.co_freevars
