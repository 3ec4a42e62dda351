"""Reads a pickle that holds only plain data.

The standard unpickler is unsafe even with `find_class` refused: nine bytes make it allocate
gigabytes for its memo, and a deeply nested tuple as a key overflows the C stack. This one has no
instruction that imports or calls anything, and it hashes only strings and numbers.
"""

import pickletools
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from ddpkit.errors import ReadError

T = TypeVar("T")
_CODE = {op.name: ord(op.code) for op in pickletools.opcodes}


def _table(**meanings: T) -> dict[int, T]:
    return {_CODE[name]: meaning for name, meaning in meanings.items()}


# The width in bytes of each instruction's unsigned argument.
_GET = _table(BINGET=1, LONG_BINGET=4)
_PUT = _table(BINPUT=1, LONG_BINPUT=4)
_UNSIGNED = _table(BININT1=1, BININT2=2)
_TEXT = _table(SHORT_BINUNICODE=1, BINUNICODE=4)
_IGNORED = _table(PROTO=1, FRAME=8)

_FRESH: dict[int, Callable[[], object]] = _table(
    EMPTY_LIST=list,
    EMPTY_DICT=dict,
    EMPTY_TUPLE=tuple,
    NONE=lambda: None,
    NEWTRUE=lambda: True,
    NEWFALSE=bool,
)
_TAKES = _table(APPEND=1, SETITEM=2, TUPLE1=1, TUPLE2=2, TUPLE3=3)
_FILLS = _table(APPEND=list, APPENDS=list, SETITEM=dict, SETITEMS=dict)
_TO_MARK = _table(APPENDS=None, SETITEMS=None, TUPLE=None)
_IMPORTS = _table(GLOBAL=0, STACK_GLOBAL=0, INST=0, EXT1=0, EXT2=0, EXT4=0, REDUCE=0, BINPERSID=0)
_MARK, _STOP, _MEMOIZE = _CODE["MARK"], _CODE["STOP"], _CODE["MEMOIZE"]
_BININT, _LONG1, _BINFLOAT = _CODE["BININT"], _CODE["LONG1"], _CODE["BINFLOAT"]


def load_plain(data: bytes) -> object:
    try:
        return _load(data)
    except (IndexError, KeyError, UnicodeDecodeError, struct.error):
        raise ReadError("the pickle is damaged or cut short") from None


def _load(data: bytes) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    at = 0
    while (code := data[at]) != _STOP:
        at += 1
        if width := _GET.get(code):
            stack.append(memo[int.from_bytes(data[at : at + width], "little")])
        elif width := _UNSIGNED.get(code):
            stack.append(int.from_bytes(data[at : at + width], "little"))
        elif width := _PUT.get(code):
            memo[int.from_bytes(data[at : at + width], "little")] = stack[-1]
        elif code == _MARK:
            marks.append(len(stack))
        elif code in _FRESH:
            stack.append(_FRESH[code]())
        elif code in _TO_MARK or code in _TAKES:
            _gather(stack, marks.pop() if code in _TO_MARK else len(stack) - _TAKES[code], code)
        elif code == _MEMOIZE:
            memo[len(memo)] = stack[-1]
        else:
            width = _read_sized(stack, data, at, code)
        at += width or 0
    return stack[-1]


def _gather(stack: list[Any], start: int, code: int) -> None:
    items = stack[start:]
    del stack[start:]
    kind = _FILLS.get(code)
    if kind is None:
        stack.append(tuple(items))
    elif type(stack[-1]) is not kind:
        raise KeyError(code)
    elif kind is list:
        stack[-1] += items
    elif {str, int}.issuperset(map(type, items[::2])):
        stack[-1].update(zip(items[::2], items[1::2], strict=False))
    else:
        raise ReadError("the pickle has keys that no Flight Recorder dump has")


def _read_sized(stack: list[Any], data: bytes, at: int, code: int) -> int:
    """Runs one of the rarer instructions, and returns how many bytes it took."""
    if width := _TEXT.get(code):
        end = at + width + int.from_bytes(data[at : at + width], "little")
        stack.append(data[at + width : end].decode())
        return end - at
    if code == _BININT:
        stack.append(struct.unpack_from("<i", data, at)[0])
        return 4
    if code == _LONG1:
        stack.append(int.from_bytes(data[at + 1 : at + 1 + data[at]], "little", signed=True))
        return 1 + data[at]
    if code == _BINFLOAT:
        stack.append(struct.unpack_from(">d", data, at)[0])
        return 8
    if code in _IGNORED:
        return _IGNORED[code]
    if code in _IMPORTS:
        raise ReadError(
            "refused: the pickle names a global, so loading it could run code. "
            "A Flight Recorder dump holds only plain data"
        )
    raise ReadError("the pickle is damaged, or holds more than a Flight Recorder dump's plain data")
