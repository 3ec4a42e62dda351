"""A tap that only watches, for a job that ddpkit did not start.

Every call goes straight on with its own Work, and the job keeps its timeouts. A thread of the
recorder's does all the writing, so a slow or full disk costs the job nothing.
"""

import atexit
import contextlib
import linecache
import mmap
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ddpkit.errors import UsageError, describe_bug
from ddpkit.journal import ring
from ddpkit.journal.clock import Clock
from ddpkit.journal.history import History
from ddpkit.rank import frames, internals
from ddpkit.rank.calls import completion
from ddpkit.rank.calls.batches import Batches
from ddpkit.rank.calls.groups import Groups, NoSuchRankError
from ddpkit.rank.calls.ledger import Call, Ledger
from ddpkit.rank.calls.operators import Operator
from ddpkit.rank.calls.reader import CallReader, is_tapped
from ddpkit.rank.failures import describe_error
from ddpkit.trace import Collective, RankSnapshot, Site, rank_file, user_site
from ddpkit.trace.storage import write_atomically

_TICK = 0.25
_STALL = 2.0  # a call that has been unfinished this long is being waited for
_QUIET = 0.5  # write as soon as the calls have stopped for this long,
_REFRESH = 5.0  # and this often in any case
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "MASTER_PORT")


def start_recorder(folder: Path) -> None:
    """Start recording, unless ddpkit already watches this process."""
    if is_tapped():
        return
    if dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        raise UsageError(
            "ddpkit.record does not know this process's rank. Start the job with torchrun, or "
            "call ddpkit.record.start right after init_process_group."
        )
    Recorder(folder, rank, world_size)


class Recorder:
    """Taps this process, and keeps its rank file up to date until it exits."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size
        self._attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
        self._path = rank_file.path_in(folder, rank, self._attempt)
        self._pid = os.getpid()
        self._lock = threading.Condition()
        self._writing = threading.Lock()
        self._stopped = False
        self._complained = False
        self._backend: str | None = None

        memory = mmap.mmap(-1, ring.SIZE, flags=mmap.MAP_PRIVATE)
        self._clock = Clock()
        self._ledger = Ledger(ring.Writer(memory), self._lock)
        self._history = History(ring.Reader(memory), self._clock, self._clock, lambda own: own)
        self._watched: dict[Call, completion.IsDone] = {}
        self._last_call = time.monotonic()

        internals.hide_from_compiler()
        self._groups = Groups(rank, world_size, in_a_world=False)
        self._reader = CallReader(rank, self._groups)
        self._batches = Batches(self._pass_on)
        self._reader.intercept(self._kernel)
        atexit.register(self._at_exit)
        threading.Thread(target=self._keep_writing, name="ddpkit-record", daemon=True).start()

    def _kernel(self, op: Operator, keyset: Any, *args: Any) -> Any:
        keyset &= internals.BELOW_TAP
        launch = partial(op.redispatch, keyset, *args)
        call = stream = None
        if not self._stopped and not keyset.has(internals.META_KEY):
            with self._harmlessly(), contextlib.suppress(NoSuchRankError), self._lock:
                if not self._backend and dist.is_initialized():
                    self._backend = str(dist.get_backend())
                stream = completion.stream_of(op, args) if keyset.has(internals.CUDA_KEY) else None
                call = self._reader.read(op, args, self._reader.origins.current(), stream)
        if call is None or (stream is not None and self._batches.join(call, stream)):
            return launch()
        return self._pass_on([call], stream, launch, op.work_in)

    def _pass_on(
        self,
        calls: list[Call],
        stream: torch.cuda.Stream | None,
        launch: Callable[[], Any],
        work_in: Callable[[Any], Any] = lambda work: work,
    ) -> Any:
        with self._harmlessly(), self._lock:
            self._reap(oldest_only=True)
            for call in calls:
                self._ledger.issue(call, started=True)
            self._last_call = time.monotonic()
        try:
            result = launch()
        except Exception as error:
            with self._harmlessly():
                for call in calls:
                    self._finish(call, error)
            raise
        with self._harmlessly(), self._lock:
            work = work_in(result)
            is_done = (
                completion.on_host(work) if stream is None else completion.on_device(work, stream)
            )
            self._watched.update(dict.fromkeys(calls, is_done))
        return result

    def _reap(self, oldest_only: bool = False) -> None:
        """Let go of finished calls, and so of their tensors."""
        for call in list(self._watched):
            try:
                if self._watched[call]() or self._ledger.is_full:
                    self._finish(call)
                elif oldest_only:
                    return
            except RuntimeError as error:
                self._finish(call, error)

    def _finish(self, call: Call, error: Exception | None = None) -> None:
        with self._lock:
            self._watched.pop(call, None)
            self._ledger.finish(call, error)

    def _keep_writing(self) -> None:
        written_at, written = -_REFRESH, None
        while not self._stopped:
            with self._harmlessly():
                with self._lock:
                    self._reap()
                    self._history.catch_up()
                    state = (self._history.header.version, self._stalled())
                now = time.monotonic()
                if now - written_at > _REFRESH or (
                    state != written and now - self._last_call > _QUIET
                ):
                    self._write()
                    written_at, written = now, state
            time.sleep(_TICK)

    def _stalled(self) -> bool:
        oldest = next(iter(self._ledger.unfinished.values()), None)
        return oldest is not None and time.monotonic() - self._last_call > _STALL

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            with self._harmlessly():
                self._write(exiting=True)
            self._groups.let_go()

    def _write(self, exiting: bool = False) -> None:
        # A disk that hangs must not keep the job from exiting.
        if not self._writing.acquire(timeout=_REFRESH):
            return
        try:
            if self._stopped:
                return
            self._stopped = exiting
            text = rank_file.dumps(self._record(exiting))
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, text)
        except (OSError, UsageError) as error:
            self._complain(str(error))
        finally:
            self._writing.release()

    def _record(self, exiting: bool) -> rank_file.RankFile:
        with self._lock:
            self._reap()
            self._history.catch_up()
            calls = self._history.collectives(rank_file.KEPT)
            rank = self._snapshot(calls, exiting)
            groups = {name: rank_file.pack_members(m) for name, m in self._history.groups.items()}
        sites = [rank.site, *rank.stack, *(call.site for call in calls)]
        job = (os.environ.get(name, "") for name in _JOB_VARIABLES)
        return rank_file.RankFile(
            job=" ".join(job),
            attempt=self._attempt,
            world_size=self._world_size,
            backend=self._backend,
            now=self._clock.now(),
            rank=rank,
            groups=groups,
            sources=_excerpts([site for site in sites if site and not site.library]),
        )

    def _snapshot(self, calls: tuple[Collective, ...], exiting: bool) -> RankSnapshot:
        stack = frames.stack(frames.main_frame())
        rank = RankSnapshot(
            rank=self._rank,
            state="running",
            pid=self._pid,
            since=self._clock.at(self._last_call),
            site=user_site(stack),
            stack=stack,
            collectives=calls,
            last_seq=dict(self._history.last_seq),
        )
        if exiting and (error := getattr(sys, "last_value", None)):
            failed = [call.id for call in calls if call.state == "failed"]
            from_back_end = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
            failure, stack = describe_error(error, in_collective=from_back_end)
            awaiting = tuple(failed[:1]) if from_back_end else ()
            failure = replace(failure, at=None)
            return replace(
                rank,
                state="failed",
                failure=failure,
                site=failure.site,
                stack=stack,
                awaiting=awaiting,
            )
        if exiting:
            return replace(rank, state="idle", exited=True, site=None, stack=())
        if self._stalled() and (queue := rank.queue):
            # A blocking call on the CPU holds the host. Otherwise the wait is only inferred.
            held = [call for call in queue if call.blocking and call.stream is None]
            awaiting = tuple(call.id for call in held or queue)
            return replace(rank, state="waiting", awaiting=awaiting, inferred=not held)
        return rank

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._complained &= self._stopped  # a bug is worth telling after a full disk
            self._stopped = True
            self._complain(
                describe_bug("in the recorder, which has stopped", traceback.format_exc())
            )
            with contextlib.suppress(OSError):
                self._path.unlink()  # a record that stops would look like a rank that died

    def _complain(self, problem: str) -> None:
        if not self._complained:
            self._complained = True
            print(
                f"ddpkit.record cannot keep rank {self._rank}'s record. The job goes on. {problem}",
                file=sys.stderr,
            )


def _excerpts(sites: list[Site]) -> dict[str, str]:
    wanted: dict[str, set[int]] = {}
    for site in sites:
        wanted.setdefault(site.file, set()).update(range(site.line - 3, site.line + 4))
    return {
        file: "".join(
            linecache.getline(file, number) if number in numbers else "\n"
            for number in range(1, max(numbers) + 1)
        )
        for file, numbers in wanted.items()
    }
