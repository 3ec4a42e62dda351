"""Describes the public interface as plain values, so that a release's can be stored.

At each release, run `python -m tests.unit.interface > tests/samples/interface-COMMIT.json`.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
from pathlib import Path

import ddpkit
from ddpkit import lessons, record
from ddpkit.checking.result import CheckResult
from ddpkit.cli import main

SAMPLES = Path(__file__).parents[1] / "samples"


def describe():
    saved = ddpkit.load(SAMPLES / "trace-format-1.json")
    trace, report = saved.snapshot(), saved.diagnose()
    finding, rank = report.findings[0], trace.ranks[1]
    checked = CheckResult(**vars(report), passed=False, verdict="", runs=1)
    results = {
        "load()": saved,
        "snapshot()": trace,
        "snapshot().ranks[]": rank,
        "queues()[][]": rank.queue[0],
        "queues()[][].site": rank.queue[0].site,
        "diagnose()": report,
        "diagnose().findings[]": finding,
        "diagnose().findings[].sites[]": finding.sites[0],
        "diagnose().timeouts[]": report.timeouts[0],
        "check()": checked,
    }
    names = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (ddpkit, lessons, record)
        for name in module.__all__
    }
    classes = {name: value for name, value in names.items() if isinstance(value, type)}
    classes |= {name: type(value) for name, value in results.items()}
    for owner, kind in classes.items():
        if not issubclass(kind, BaseException):
            fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
            public = {name for name in [*dir(kind), *(f.name for f in fields)] if name[0] != "_"}
            names |= {f"{owner}.{name}": getattr(kind, name, None) for name in sorted(public)}
    return {
        "names": {name: _parameters(name, value) for name, value in names.items()},
        "errors": {
            name: [base.__name__ for base in kind.__mro__ if base.__name__[0] != "_"]
            for name, kind in classes.items()
            if issubclass(kind, BaseException)
        },
        "flags": {command: _flags(command) for command in ("lab", "run", "check", "explain")},
        "json": sorted({*_keys(report.to_dict()), *_keys(checked.to_dict())}),
    }


def _parameters(name, value):
    """Those of a function, each as `KIND name=default`."""
    is_built_by_users = name in ("ddpkit.Schedule", "ddpkit.lessons.Drill")
    if not (inspect.isfunction(value) or inspect.ismethod(value) or is_built_by_users):
        return []
    return [
        f"{each.kind.name} {each.name}"
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(value).parameters.values()
    ]


def _flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue())))


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
