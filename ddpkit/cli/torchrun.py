"""The part of torchrun's command line that `ddpkit run` and `ddpkit check` share."""

import argparse
import os
from typing import Any, NoReturn

from ddpkit.errors import UsageError

_ONE_MACHINE = "all ranks run on this machine, and meet on its loopback interface"
_ONE_TRY = "ddpkit reports the first failure, and restarts nothing"
_OUTPUT = "every rank's output is shown here, with its rank"
_PYTHON = "the script runs inside ddpkit's own Python processes"
_REFUSED = {
    _ONE_MACHINE: "node-rank master-addr master-port local-addr role rdzv-backend rdzv-endpoint "
    "rdzv-id rdzv-conf",
    _ONE_TRY: "max-restarts monitor-interval",
    _OUTPUT: "log-dir redirects tee local-ranks-filter logs-specs",
    _PYTHON: "no-python run-path start-method",
}


class _Refuse(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, _: Any, __: Any, flag: str | None = None
    ) -> NoReturn:
        parser.exit(2, f"ddpkit: torchrun's {flag} does not apply: {self.const}. Leave it out.\n")


def add_script_arguments(parser: argparse.ArgumentParser, nproc: int) -> None:
    add = parser.add_argument
    add("script", metavar="SCRIPT", help="a script for torchrun")
    add("args", metavar="ARG", nargs=argparse.REMAINDER, help="its arguments").required = False
    add(
        *_spellings("nproc-per-node"),
        type=_nproc,
        default=nproc,
        metavar="N",
        dest="nproc",
        help="how many ranks (default: %(default)s)",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is the name of a module")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="replace the timeouts that the script gives its groups",
    )
    add(
        "--backend",
        choices=["auto", "gloo", "nccl"],
        default="auto",
        help="auto is NCCL if every rank can have a GPU, and otherwise gloo on the CPU",
    )
    add(
        "--no-cpu-swap",
        dest="cpu_swap",
        action="store_false",
        help="do not give the script gloo for NCCL and the CPU for CUDA",
    )
    add(
        "--no-causes",
        dest="find_causes",
        action="store_false",
        help="do not record the branches that the ranks take, and so name no cause",
    )
    add("--json", metavar="FILE", help="also write the report as JSON; - prints only the JSON")

    add("--standalone", action="store_true", help=argparse.SUPPRESS)
    add("--nnodes", type=_one_node, help=argparse.SUPPRESS)
    for why, names in _REFUSED.items():
        for name in names.split():
            add(*_spellings(name), action=_Refuse, nargs="?", const=why, help=argparse.SUPPRESS)
    parser.allow_abbrev = False  # or a flag of the script could pass for one of these


def refuse_to_overwrite(script_file: str, json_path: str | None) -> None:
    if json_path and os.path.realpath(json_path) == os.path.realpath(script_file):
        raise UsageError(f"--json would overwrite the script {json_path}")


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def _nproc(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give the number of ranks, such as 4, not {text!r}")
    return int(text)


def _one_node(text: str) -> str:
    if text not in ("1", "1:1"):
        raise argparse.ArgumentTypeError(
            f"{_ONE_MACHINE}. Give the whole world size to --nproc-per-node instead."
        )
    return text
