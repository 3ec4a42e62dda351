"""From paths to streams of bytes: folders, gzip, UTF-16, and what kind of thing each file is."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BufferedReader, RawIOBase
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal

from ddpkit.errors import ReadError
from ddpkit.readers import limits

BLOCK = 1 << 16
Kind = Literal["log", "pickle", "json", "trace"]
Progress = Callable[[int], object]  # told how many more bytes were read

_ARCHIVES = {
    b"PK\x03\x04": "a zip archive",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
# A dump's keys are sorted, so whichever of these it has comes before its long list of entries.
_DUMP_JSON = re.compile(
    rb"(\xef\xbb\xbf)?\s*(```\w*\s*)?"
    rb'\{(?=\s*"(comm_lib_|nccl_|entries"|pg_config"|pg_status"|version"))'
    rb'.*?"(pg_config|collective_seq_id|profiling_name)"\s*:',
    re.DOTALL,
)
_SAVED_TRACE = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"ddpkit"')
_CONTROL = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))


@dataclass(frozen=True)
class Pasted:
    """Input that has no path: a paste, an upload or standard input."""

    name: str
    stream: IO[bytes]


Source = Path | Pasted


def files_in(folder: Path, depth: int = 0) -> Iterator[Path]:
    """The files below a folder, in natural order. Hidden ones and linked folders are left out."""
    if depth > limits.FOLDER_DEPTH:
        raise ReadError(f"{folder} is more than {limits.FOLDER_DEPTH} folders deep")
    try:
        paths = sorted(folder.iterdir(), key=_natural)
    except OSError:
        yield folder  # opening it fails again, and is reported like any unreadable file
        return
    for path in paths:
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.is_file() or not path.exists():  # a pipe or a device could block for ever
                yield path
        elif not path.is_symlink():
            yield from files_in(path, depth + 1)


def _natural(path: Path) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", path.name)]


def sniff(stream: IO[bytes], progress: Progress) -> tuple[Kind, Iterator[bytes]]:
    """What the stream holds, and its content: decompressed, and in UTF-8 if it was UTF-16."""
    counted = _Counted(stream, progress)
    blocks = _decompressed(counted)
    head = next(blocks, b"")
    blocks = chain([head], blocks)
    if _PICKLE.match(head):
        return "pickle", blocks
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        blocks = map(str.encode, codecs.iterdecode(blocks, "utf-16", "replace"))
        head = next(blocks, b"")
        blocks = chain([head], blocks)
    _require_text(head)
    if _SAVED_TRACE.match(head):
        return "trace", blocks
    return "json" if _DUMP_JSON.match(head) else "log", blocks


def _require_text(head: bytes) -> None:
    if len(head) < BLOCK and not head.removeprefix(codecs.BOM_UTF8).strip():
        raise ReadError("it is empty")
    for magic, what in _ARCHIVES.items():
        if head.startswith(magic):
            raise ReadError(f"it is {what}: unpack it first")
    # NULs alone prove nothing: network file systems leave holes in logs.
    solid = head.replace(b"\0", b"")
    if 50 * (len(solid) - len(solid.translate(None, _CONTROL))) >= len(solid):
        raise ReadError("it is a binary file, not a log or a Flight Recorder dump")


class _Counted(RawIOBase):
    def __init__(self, stream: IO[bytes], progress: Progress) -> None:
        self._stream = stream
        self._progress = progress
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        self._progress(len(data))
        return len(data)


def _decompressed(counted: _Counted) -> Iterator[bytes]:
    stream: BufferedReader[_Counted] | gzip.GzipFile = BufferedReader(counted)
    depth = total = 0
    try:
        while stream.peek(2).startswith(b"\x1f\x8b"):
            if (depth := depth + 1) > limits.GZIP_DEPTH:
                raise ReadError(f"it is compressed more than {limits.GZIP_DEPTH} times over")
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        while block := stream.read(BLOCK):
            total += len(block)
            if total > max(limits.GZIP_GRACE_BYTES, limits.GZIP_RATIO * counted.count):
                raise ReadError(
                    f"it expands more than {limits.GZIP_RATIO} times, unlike any log: "
                    "if it is one, unpack it first"
                )
            yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ReadError(f"its gzip data is damaged ({error})") from None


def whole(blocks: Iterator[bytes]) -> bytes:
    """All of a dump or a saved trace, which cannot be read piece by piece."""
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > limits.DUMP_BYTES:
            raise ReadError(
                f"it is over the limit for a dump or a trace, {limits.DUMP_BYTES >> 20} MB"
            )
    return bytes(data)
