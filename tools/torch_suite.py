"""Run the CPU tests of torch's own distributed_test.py under `ddpkit run`.

A test that fails there is run under torchrun too. This fails if any passes only under torchrun.

    python tools/torch_suite.py [NAME ...]
"""

import contextlib
import inspect
import io
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

RANKS = 3
# These count profiler events that guard mode changes. docs/limits.md gives the reasons.
KNOWN = {
    "test_all_reduce_sum_async",
    "test_send_recv_any_source_autograd_profiler",
    "test_send_recv_any_source_torch_profiler",
}
_NEEDS_MORE = re.compile(r"@skip_if_(lt_x_gpu|no_gpu|small_worldsize)")  # GPUs, or eight ranks
# Every store is a file, so that nothing listens beyond loopback.
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
_TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]


def bodies() -> type:
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    from torch.testing._internal.distributed import distributed_test as suite

    return type("Bodies", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})


def run_on_this_rank(name: str, folder: str) -> None:
    import torch
    import torch.distributed as dist

    os.environ.update(TEMP_DIR=folder, INIT_METHOD=f"file://{folder}/init_dir/store")
    test = bodies()(name)
    test.rank, test.file_name = int(os.environ["RANK"]), os.path.join(folder, "store")
    dist.init_process_group("gloo", test.init_method, rank=test.rank, world_size=RANKS)
    test._barrier()
    torch.manual_seed(0)  # the tests count on equal models
    getattr(type(test), name)(test)
    test._barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def arguments(name: str) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        for part in "barrier", "test_dir", "init_dir":
            Path(folder, part).mkdir()
        yield ["--nproc-per-node", str(RANKS), __file__, "--on-rank", name, folder]


def under_ddpkit(name: str) -> tuple[bool, str]:
    from ddpkit.cli import main

    output = io.StringIO()
    with (
        arguments(name) as words,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        return main(["run", "--backend", "gloo", *words]) == 0, output.getvalue()


def passes_under_torchrun(name: str) -> bool:
    with arguments(name) as words:
        command = [*_TORCHRUN, f"--rdzv-endpoint={words[-1]}/rendezvous", *words]
        environ = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return not subprocess.run(command, env=environ, capture_output=True, check=False).returncode


def cpu_tests() -> list[str]:
    return [
        name
        for name, body in inspect.getmembers(bodies(), inspect.isfunction)
        if name.startswith("test_")
        and not getattr(body, "__unittest_skip__", False)
        and not _NEEDS_MORE.search(inspect.getsource(body))
    ]


def compare(names: list[str]) -> int:
    outcomes: Counter[str] = Counter()
    for name in names or cpu_tests():
        passed, output = under_ddpkit(name)
        if passed:
            outcome = "passed"
        elif name in KNOWN:
            outcome = "failed as documented"
        elif passes_under_torchrun(name):
            outcome = "passed only under torchrun"
            print(output[-3000:])
        else:
            outcome = "failed under both"
        outcomes[outcome] += 1
        print(f"{name}: {outcome}", flush=True)
    print(", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common()))
    return int(outcomes["passed only under torchrun"] > 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--on-rank"]:
        run_on_this_rank(*sys.argv[2:])
    else:
        sys.exit(compare(sys.argv[1:]))
