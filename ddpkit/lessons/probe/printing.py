"""Keeps a copy of what a rank prints or logs, since a result may be reported that way."""

import logging
import sys
from contextlib import ExitStack
from io import StringIO
from typing import Any, TextIO
from unittest.mock import patch


class _Tee:
    def __init__(self, stream: TextIO, copy: StringIO) -> None:
        self._stream, self._copy = stream, copy

    def write(self, text: str) -> int:
        self._copy.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def copy_output(undo: ExitStack) -> StringIO:
    copy, make_record = StringIO(), logging.getLogRecordFactory()

    def make_and_copy(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        print(record.getMessage(), file=copy)  # its handler may hold a stream from before
        return record

    streams = {name: _Tee(getattr(sys, name), copy) for name in ("stdout", "stderr")}
    for name, stream in streams.items():
        undo.enter_context(patch.object(sys, name, stream))
    logging.setLogRecordFactory(make_and_copy)
    undo.callback(logging.setLogRecordFactory, make_record)
    return copy
