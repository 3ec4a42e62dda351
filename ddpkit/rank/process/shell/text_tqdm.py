"""What `tqdm.notebook` is on a rank. Its widgets need the kernel, so this draws the bar as text."""

from typing import Any

from tqdm import std


class tqdm_notebook(std.tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, display: bool = True, **options: Any) -> None:
        options.pop("ncols", None)  # in pixels
        options["disable"] = bool(options.get("disable"))  # None would mean "unless on a terminal"
        super().__init__(*args, **options)


def tnrange(*args: int, **options: Any) -> tqdm_notebook:
    return tqdm_notebook(range(*args), **options)


tqdm, trange = tqdm_notebook, tnrange
