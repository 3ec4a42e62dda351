"""What `ddpkit attach` takes on eight ranks, and what `ddpkit watch` costs a job.

    python benchmarks/jobs.py [--rounds 4]

A job under `watch` and two under plain torchrun stay up together and run short bursts in turn, so
that drift hits them alike. The second plain one shows how much equal jobs differ. Each round
starts all three anew. Run it on an idle machine.
"""

import argparse
import collections
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from speed import ITERATION, TINY, TORCHRUN

DDPKIT = [sys.executable, "-m", "ddpkit"]
HUNG = """
import time
def train():
    for step in range(9):
        if step == 3 and dist.get_rank() == 5:
            print('ready', flush=True)
            time.sleep(600)
        dist.all_reduce(torch.ones(1))
train()
"""
WORKLOADS = {"one-element all_reduce": TINY, "DDP iteration": ITERATION}
BURSTS_ON_DEMAND = f"""
scopes = [{{'torch': torch, 'dist': dist}} for _ in range({len(WORKLOADS)})]
for scope, code in zip(scopes, {list(WORKLOADS.values())!r}):
    exec(code, scope)
first = dist.get_rank() == 0
if first: print('ready', flush=True)
while True:
    if first: input()
    dist.barrier()
    laps = [scope['burst']() for scope in scopes]
    if first: print(*laps, flush=True)
"""
BURSTS = 12


@contextlib.contextmanager
def job(ranks, code, prefix=()):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(
            f"import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n{code}"
        )
        process = subprocess.Popen(
            [*prefix, *TORCHRUN, f"--nproc-per-node={ranks}", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            for end in psutil.Process.suspend, psutil.Process.kill:
                for member in family:
                    end(member)
            process.wait()


def attach_seconds(times=5):
    with job(8, HUNG) as hung:
        for _ in range(times):
            start = time.perf_counter()
            result = subprocess.run([*DDPKIT, "attach", str(hung.pid)], capture_output=True)
            yield time.perf_counter() - start
            assert result.stdout.startswith(b"absent-rank (likely): rank 5 "), result


def watch_round():
    """The median burst of each workload, by job."""
    prefixes = {"torchrun": (), "watch": (*DDPKIT, "watch", "--"), "torchrun again": ()}
    laps = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        jobs = {n: stack.enter_context(job(2, BURSTS_ON_DEMAND, p)) for n, p in prefixes.items()}
        for order in itertools.islice(itertools.cycle(itertools.permutations(jobs)), BURSTS):
            for name in order:
                print(file=jobs[name].stdin, flush=True)
                seconds = map(float, jobs[name].stdout.readline().split())
                for workload, lap in zip(WORKLOADS, seconds, strict=True):
                    laps[workload, name].append(lap)
    return {key: statistics.median(values) for key, values in laps.items()}


def summary(values, unit):
    return f"{statistics.median(values):.3f}{unit} ({min(values):.3f} to {max(values):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    print(f"attach, 8 ranks, the whole command: {summary(list(attach_seconds()), ' s')}")
    results = [watch_round() for _ in range(rounds)]
    for workload in WORKLOADS:
        plain = [1000 * each[workload, "torchrun"] for each in results]
        print(f"{workload} under torchrun: {summary(plain, ' ms')}")
        for name in "watch", "torchrun again":
            ratios = [each[workload, name] / each[workload, "torchrun"] for each in results]
            print(f"  {name}: {summary(ratios, 'x')}")


if __name__ == "__main__":
    main()
