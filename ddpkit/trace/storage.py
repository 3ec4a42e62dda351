"""Reading and writing the files that users name."""

import contextlib
import os
import secrets
from pathlib import Path

import webencodings

from ddpkit.errors import UsageError

FilePath = str | os.PathLike[str]


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f'A path is text, such as "hang.json", not {type(path).__name__}.')
    return Path(os.path.expanduser(path))


def read_text(path: FilePath) -> str:
    """UTF-8, unless a byte order mark says otherwise."""
    return str(webencodings.decode(as_path(path).read_bytes(), "utf-8")[0])


def write_atomically(path: FilePath, text: str) -> None:
    """Replace a file so that a reader sees the old file or the whole new one."""
    target = as_path(path).resolve()
    if target.exists() and not target.is_file():
        raise UsageError(f'{path} is not a regular file. Name one, such as "hang.json".')
    draft = target.with_name(f".ddpkit-{secrets.token_hex(8)}")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
