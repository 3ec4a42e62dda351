"""Speed and memory of `ddpkit explain`, beside a plain read of the same file.

    python benchmarks/explain.py [--megabytes 1000]

Each figure is the best of three runs of the whole command, start-up included, with the file in
the page cache. Exits 1 if a budget is missed.
"""

import argparse
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL_LOG = Path(__file__).parents[1] / "notebooks" / "logs" / "rank0-validation.log"
EXPLAIN = [sys.executable, "-m", "ddpkit", "explain"]
PLAIN_READ = [
    sys.executable,
    "-c",
    "import pathlib, sys\n"
    "path = pathlib.Path(sys.argv[1])\n"
    "for file in path.iterdir() if path.is_dir() else [path]:\n"
    "    for line in file.open('rb'): pass",
]


def measure(command, status):
    """Seconds, and peak resident megabytes."""
    runs = []
    for _ in range(3):
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, ended, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ended)
        if process.returncode != status:
            sys.exit(f"{command} exited {process.returncode}")
        unit = 1e6 if sys.platform == "darwin" else 1e3
        runs.append((time.perf_counter() - start, usage.ru_maxrss / unit))
    return min(runs)


def training_log(path, megabytes, line_end="\n"):
    """Logger lines from eight ranks, progress bars and NCCL's chatter, then a timeout."""
    numbers = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        lines = []
        for step in range(4000):
            lines += [
                f"[rank{step % 8}]: 2025-01-22 13:30:{step % 60:02} INFO train.py:212 step {step} "
                f"| loss {numbers.random():.4f} | grad norm {numbers.random():.3f} | lr 3e-4",
                f" 42%|████▏     | {step}/9500 [10:46<14:03, {numbers.random():.2f}it/s]",
                f"host0:41:99 [{step % 8}] NCCL INFO AllReduce: opCount {step:x} count 268291",
            ]
        stretch = line_end.join(lines) + line_end
        while file.tell() < megabytes * 1e6:
            file.write(stretch)
        file.write(SMALL_LOG.read_text(encoding="utf-8").replace("\n", line_end))


def wide_log(path, ranks):
    """Everything that rank 1 printed in the small log, from every rank but 0."""
    text = SMALL_LOG.read_text(encoding="utf-8")
    lines = text.splitlines(keepends=True)
    own = [line for line in lines if "[rank1]" in line] + [x for x in lines if "frame #" in x][:7]
    with path.open("w", encoding="utf-8") as file:
        for rank in range(1, ranks):
            file.write("".join(own).replace("rank1", f"rank{rank}").replace("k 1]", f"k {rank}]"))


def dumps(folder, ranks):
    """Full rings of 2,000 entries with 20 frames each. Rank 0 lacks the last entry."""
    frames = [{"name": "step", "filename": "train.py", "line": line} for line in range(20)]
    entries = [
        {
            "process_group": ("0", "default_pg"),
            "collective_seq_id": seq,
            "profiling_name": "nccl:all_reduce",
            "input_sizes": [[268291]],
            "input_dtypes": ["Float"],
            "output_sizes": [[268291]],
            "output_dtypes": ["Float"],
            "retired": seq < 2000,
            "frames": list(frames),
        }
        for seq in range(1, 2001)
    ]
    folder.mkdir()
    for rank in range(ranks):
        content = {"entries": entries if rank else entries[:-1]}
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(content, protocol=2))


def report(name, path):
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6
    seconds, memory = measure([*EXPLAIN, path], status=1)
    plain, plain_memory = measure([*PLAIN_READ, path], status=0)
    print(
        f"| {name} | {size:,.2f} | {seconds:.2f} | {size / seconds:,.1f} | {seconds / plain:.1f} "
        f"| {memory:.0f} | {memory / plain_memory:.1f} |",
        flush=True,
    )
    return seconds, size / seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    megabytes = parser.parse_args().megabytes

    print("| Input | MB | Seconds | MB/s | Time / plain read | Peak MB | Peak / plain read |")
    print("|---|---|---|---|---|---|---|")
    small, _, _ = report("small log", SMALL_LOG)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "job.log"
        training_log(log, megabytes)
        _, speed, memory = report("training log", log)
        for share in 10, 5:
            training_log(log, megabytes / share, line_end=" ")
            report("training log on one line", log)
        for ranks in 4096, 16384:
            wide_log(log, ranks)
            report(f"timeouts of {ranks:,} ranks", log)
        dumps(Path(folder) / "dumps", 64)
        report("dumps of 64 ranks", Path(folder) / "dumps")

    budgets = {"0.3 s": small < 0.3, "100 MB/s": speed >= 100, "200 MB": memory < 200}
    if missed := [budget for budget, met in budgets.items() if not met]:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
