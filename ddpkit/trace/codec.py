"""Records to JSON values and back, by following their type annotations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache, lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from ddpkit.trace.evidence import Evidence
from ddpkit.trace.records import Site

_FOREVER = "inf"  # JSON has no infinity


class Malformed(ValueError):
    """A JSON value is not what the records have in its place."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.path) or 'it'} {self.problem}"


class Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    # Values of these types decode to themselves. A large job has millions, so they skip the call.
    as_is: frozenset[type] = frozenset()


@cache
def codec(kind: Any) -> Codec:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Site:
        return _shared(_record(kind))
    if is_dataclass(kind):
        return _record(kind)
    if origin in (Union, UnionType):
        return _union(arguments)
    if origin is tuple and arguments[1:] == (...,):
        return _sequence(codec(arguments[0]))
    if origin is Mapping and arguments[0] is str:
        return _mapping(codec(arguments[1]))
    if origin is Literal:
        return Codec(_same, lambda value: _one_of(arguments, value))
    if kind is float:
        return Codec(
            lambda number: _FOREVER if number == math.inf else number,
            lambda value: math.inf if value == _FOREVER else _checked(value, float, int),
            frozenset([float, int]),
        )
    if kind in (int, str, bool):
        return Codec(_same, lambda value: _checked(value, kind), frozenset([kind]))
    raise TypeError(f"the trace file has no form for {kind}")


def _record(kind: Any) -> Codec:
    """Defaults are left out and unknown keys ignored, so a record can gain a defaulted field."""
    hints = get_type_hints(kind, localns={"Evidence": Evidence})
    parts = {field.name: codec(hints[field.name]) for field in fields(kind)}
    defaults = {field.name: _default(field) for field in fields(kind)}
    required = {name for name, default in defaults.items() if default is MISSING}
    as_is = {name: part.as_is for name, part in parts.items()}

    def encode(record: object) -> dict[str, Any]:
        return {
            name: part.encode(value)
            for name, part in parts.items()
            if (value := getattr(record, name)) != defaults[name]
        }

    def decode(value: Any) -> object:
        if missing := required - _checked(value, dict).keys():
            raise Malformed(f"has no {min(missing)!r}")
        given = {
            k: v if type(v) in as_is[k] and v == v else _within(k, parts[k], v)  # v != v for NaN
            for k, v in value.items()
            if k in parts
        }
        return kind(**given)

    return Codec(encode, decode)


def _shared(record: Codec) -> Codec:
    """For a flat record that recurs: equal values are decoded once."""

    @lru_cache(maxsize=4096)
    def decode_items(*items: tuple[str, Any]) -> Any:
        return record.decode(dict(items))

    def decode(value: Any) -> Any:
        try:
            return decode_items(*value.items())
        except (AttributeError, TypeError):  # it is not flat, and the record's codec says how
            return record.decode(value)

    return Codec(record.encode, decode)


def _union(kinds: tuple[Any, ...]) -> Codec:
    present = [kind for kind in kinds if kind is not NoneType]
    inner = codec(present[0]) if len(present) == 1 else _tagged(present)
    if NoneType not in kinds:
        return inner
    return Codec(
        lambda value: None if value is None else inner.encode(value),
        lambda value: None if value is None else inner.decode(value),
        inner.as_is,
    )


def _tagged(kinds: list[Any]) -> Codec:
    by_name = {kind.__name__: codec(kind) for kind in kinds}

    def encode(record: object) -> dict[str, Any]:
        name = type(record).__name__
        return {"type": name, **by_name[name].encode(record)}

    def decode(value: Any) -> object:
        return by_name[_one_of(tuple(by_name), _checked(value, dict).get("type"))].decode(value)

    return Codec(encode, decode)


def _sequence(item: Codec) -> Codec:
    as_is = item.as_is - {float}

    def decode(value: Any) -> tuple[Any, ...]:
        if type(value) is list and as_is.issuperset(map(type, value)):
            return tuple(value)
        return tuple([_within(i, item, each) for i, each in enumerate(_checked(value, list))])

    return Codec(lambda items: [item.encode(each) for each in items], decode)


def _mapping(item: Codec) -> Codec:
    return Codec(
        lambda items: {key: item.encode(each) for key, each in items.items()},
        lambda value: {k: _within(k, item, v) for k, v in _checked(value, dict).items()},
    )


def _within(key: str | int, part: Codec, value: Any) -> Any:
    try:
        return part.decode(value)
    except Malformed as error:
        error.path.insert(0, str(key))
        raise


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise Malformed(f"is {value!r:.40}, not of type {kinds[0].__name__}")
    if isinstance(value, float) and math.isnan(value):
        raise Malformed("is not a number")
    return value


def _one_of(choices: tuple[Any, ...], value: Any) -> Any:
    if value not in choices:
        raise Malformed(f"is {value!r:.40}, not one of {', '.join(choices)}")
    return value


def _default(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _same(value: Any) -> Any:
    return value
