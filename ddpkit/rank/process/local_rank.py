"""The `--local-rank` argument, which torch.distributed.launch passes and torchrun does not."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from ddpkit.rank import internals

_FLAG, _OLDER = "--local-rank", "--local_rank"
_ADVICE = (
    "The script declares {} and did not get it. If it was written for torch.distributed.launch, "
    "add --pass-local-rank, or pass_local_rank=True."
)


def pass_local_rank(rank: int) -> None:
    """In the older spelling if that is the only one that the script's parser knows."""
    sys.argv.insert(1, given := f"{_FLAG}={rank}")

    def respell(flags: list[str]) -> None:
        if _FLAG not in flags and given in sys.argv:
            sys.argv[sys.argv.index(given)] = f"{_OLDER}={rank}"

    _on_declaration(respell)


def miss_local_rank(remark: Callable[[str], None]) -> None:
    """Say so if the script turns out to expect it."""
    if not any(word.startswith((_FLAG, _OLDER)) for word in sys.argv):
        _on_declaration(lambda flags: remark(_ADVICE.format(flags[0])))


def _on_declaration(action: Callable[[list[str]], None]) -> None:
    def add_argument(original: Callable[..., Any], parser: Any, *names: str, **options: Any) -> Any:
        if flags := [name for name in names if name in (_FLAG, _OLDER)]:
            action(flags)
        return original(parser, *names, **options)

    # The base class of parsers and of their groups.
    internals.wrap(argparse._ActionsContainer, "add_argument", add_argument)
