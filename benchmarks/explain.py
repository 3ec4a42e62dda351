"""Speed and memory of `ddpkit explain`, beside a plain read of the same input.

    python benchmarks/explain.py [--megabytes 1000] [--baseline FOLDER]

Each figure is the least CPU time of five runs of the whole command, start-up included, with the
file in the page cache and Python's bytecode cached. `--baseline` is a checkout of commit 7e61fdd,
to compare the timeouts of a large job with. Exits 1 if a target is missed.
"""

import argparse
import os
import pickle
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SMALL_LOG = ROOT / "notebooks" / "logs" / "rank0-validation.log"
EXPLAIN = [sys.executable, "-m", "ddpkit", "explain"]
PLAIN_READ = [sys.executable, "-c", "import sys\nfor line in open(sys.argv[1], 'rb'): pass"]
PLAIN_LOAD = [
    sys.executable,
    "-c",
    "import pathlib, pickle, sys\n"
    "for file in pathlib.Path(sys.argv[1]).iterdir(): pickle.load(file.open('rb'))",
]


def measure(command, status, folder=ROOT):
    """CPU seconds, and peak resident megabytes."""
    runs = []
    for _ in range(5):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder)
        _, ended, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ended)
        if process.returncode != status:
            sys.exit(f"{command} exited {process.returncode}")
        unit = 1e6 if sys.platform == "darwin" else 1e3
        runs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit))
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


class Figures(NamedTuple):
    seconds: float
    times_plain: float
    megabytes: float


def report(name, path):
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6
    seconds, memory = measure([*EXPLAIN, path], status=1)
    plain, _ = measure([*(PLAIN_LOAD if path.is_dir() else PLAIN_READ), path], status=0)
    print(
        f"| {name} | {size:,.2f} | {seconds:.2f} | {size / seconds:,.1f} | {seconds / plain:.1f} "
        f"| {memory:.0f} |",
        flush=True,
    )
    return Figures(seconds, seconds / plain, memory)


def targets(folder, megabytes, baseline):
    """Measures everything, and yields each target with whether it is met."""
    yield "a small log in 0.3 s", report("small log", SMALL_LOG).seconds < 0.3

    log = folder / "job.log"
    training_log(log, megabytes)
    training = report("training log", log)
    yield "a training log within 4.5x of a plain read", training.times_plain <= 4.5
    yield "a training log in 200 MB", training.megabytes < 200
    for share in 10, 5:
        training_log(log, megabytes / share, line_end=" ")
        report("training log on one line", log)

    dumps(folder / "dumps", 64)
    loaded = report("dumps of 64 ranks", folder / "dumps")
    yield "dumps within 5x of pickle.load", loaded.times_plain <= 5

    for ranks in 16384, 4096:
        wide_log(log, ranks)
        wide = report(f"timeouts of {ranks:,} ranks", log)
    if baseline:
        before, _ = measure([*EXPLAIN, log], status=1, folder=baseline)
        print(f"The baseline takes {before:.2f} s for those, {before / wide.seconds:.1f}x as long.")
        yield "the timeouts of 4,096 ranks 5x faster than the baseline", before >= 5 * wide.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--baseline", type=Path)
    options = parser.parse_args()

    print("| Input | MB | Seconds | MB/s | Time / plain read | Peak MB |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        results = list(targets(Path(folder), options.megabytes, options.baseline))
    if missed := [target for target, met in results if not met]:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
