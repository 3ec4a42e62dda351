"""Compiling the user's code: with probes, and with its text kept as it was at that moment."""

import ast
import importlib.util
import linecache
import re
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any
from zlib import crc32

import torch

from ddpkit.rank import frames, internals
from ddpkit.rank.paths import probes
from ddpkit.rank.paths.rewrite import PROBES, QUIET, with_probes
from ddpkit.rank.status import Status
from ddpkit.wire.messages import Loaded

# numba compiles bytecode, and would choke on a probe.
_READS_BYTECODE = re.compile(r"^\s*(?:import|from) numba\b", re.MULTILINE)

PROBE_GLOBALS = {name: vars(probes)[name] for name in (PROBES, QUIET)}


def hide_probes_from_compiler() -> None:
    """Have torch.compile take every probe for quiet, so that none adds a guard or a graph break."""

    # Not a def of this module, because the compiler has been told to skip all of ddpkit's code.
    always_quiet = eval(compile("lambda key: True", "<quiet probe>", "eval"), {"__name__": "probe"})
    torch.compiler.substitute_in_graph(PROBE_GLOBALS[QUIET], skip_signature_check=True)(
        always_quiet
    )


class Loader:
    """Compiles cells, scripts and every module of the user's that the rank imports."""

    def __init__(self, status: Status, find_causes: bool) -> None:
        self._status = status
        self._find_causes = find_causes
        self._loaded: dict[str, tuple[str, list[CodeType]]] = {}  # by file
        internals.wrap(SourceFileLoader, "get_code", self._get_code)

    def rewritten(self, tree: ast.Module, file: str, text: str) -> ast.Module:
        if not self._find_causes or _READS_BYTECODE.search(text):
            return tree
        return with_probes(tree, f"p{crc32(ascii((file, text)).encode()):x}")

    def compile_file(self, file: str, source: bytes) -> CodeType:
        text = importlib.util.decode_source(source)
        code = self._compile(file, text)
        earlier_text, codes = self._loaded.get(file, (text, []))
        if earlier_text != text:  # functions of the earlier text may well live on
            self._tell(frames.mark_as_outdated(file, codes), earlier_text)
            codes = []
        self._loaded[file] = (text, [*codes, *_nested(code)])
        self._tell(file, text)
        return code

    def with_probes(self, code: CodeType) -> CodeType:
        """The same function with probes, for one that came compiled from the kernel."""
        file = code.co_filename
        text = "" if frames.is_library(file) else "".join(linecache.getlines(file))
        try:
            plain = list(_nested(compile(text, file, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return code
        alike = [each for each in plain if _place(each) == _place(code)]
        if len(alike) != 1 or _shape(alike[0]) != _shape(code):  # the file has changed since
            return code
        rewritten = _nested(self._compile(file, text))
        return next(each for each in rewritten if _place(each) == _place(code))

    def _compile(self, file: str, text: str) -> CodeType:
        tree = ast.parse(text, file)
        try:
            return compile(self.rewritten(tree, file, text), file, "exec", dont_inherit=True)
        except (RecursionError, SyntaxError):  # nested too deeply, or wrong as it was written
            return compile(text, file, "exec", dont_inherit=True)

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        """No .pyc is read or written for the user's files, so plain Python never meets a probe."""
        is_plain = type(loader) is SourceFileLoader  # a subclass may compile in its own way
        if not is_plain or frames.is_library(file := loader.get_filename(name)):
            return original(loader, name)
        return self.compile_file(file, loader.get_data(file))

    def _tell(self, file: str, text: str) -> None:
        if self._status.in_rank_process:
            self._status.tell(Loaded(file, text))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _shape(code: CodeType) -> list[object]:
    """What two compilations of one function share, even if one saw only a part of the file."""
    shape: list[object] = []
    for each in _nested(code):
        constants = {repr(value) for value in each.co_consts if not isinstance(value, CodeType)}
        lines = {line for *_, line in each.co_lines()}
        shape += each.co_names, each.co_varnames, each.co_freevars, constants, lines
    return shape
