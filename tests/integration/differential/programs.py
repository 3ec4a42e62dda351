"""Small correct programs over the torch.distributed API. Each rank saves what each of them gave.

programs.py FOLDER
"""

import contextlib
import gc
import json
import logging
import logging.handlers
import os
import sys
import tempfile
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
after, before = (rank + 1) % size, (rank - 1) % size
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def mine(length=2):
    return torch.arange(length) + 10.0 * rank


def blanks():
    return [torch.zeros(2) for _ in range(size)]


def ddp(**options):
    torch.manual_seed(0)
    return DistributedDataParallel(torch.nn.Linear(2, 2), **options)


COLLECTIVES = {
    "all_reduce": lambda: (dist.all_reduce, out := mine(), [out]),
    "all_reduce_max": lambda: (dist.all_reduce, out := mine(), [out, dist.ReduceOp.MAX]),
    "broadcast": lambda: (dist.broadcast, out := mine(), [out, 1]),
    "all_gather": lambda: (dist.all_gather, out := blanks(), [out, mine()]),
    "all_gather_into_tensor": lambda: (
        dist.all_gather_into_tensor, out := torch.zeros(2 * size), [out, mine()]
    ),
    "reduce_scatter_tensor": lambda: (
        dist.reduce_scatter_tensor, out := torch.zeros(2), [out, mine(2 * size)]
    ),
    "all_to_all_single": lambda: (
        dist.all_to_all_single, out := torch.zeros(size), [out, mine(size)]
    ),
    "gather": lambda: (dist.gather, out := None if rank else blanks(), [mine(), out, 0]),
    "scatter": lambda: (dist.scatter, out := mine(), [out, None if rank else blanks(), 0]),
    "barrier": lambda: (dist.barrier, None, []),
}  # fmt: skip


def in_each_way(prepare):
    results = []
    for mode in contextlib.nullcontext, torch.no_grad, torch.inference_mode:
        for async_op in False, True:
            with mode():
                collective, out, args = prepare()
                work = collective(*args, async_op=async_op)
                results.append([work and work.wait(), out])
    return results


PROGRAMS |= {name: lambda each=each: in_each_way(each) for name, each in COLLECTIVES.items()}


@program
def objects():
    gathered, shared, own = [None] * size, [rank], [None]
    dist.all_gather_object(gathered, "x" * rank)
    dist.broadcast_object_list(shared, 1)
    dist.scatter_object_list(own, list("abcdefgh"[:size]), 0)
    return gathered, shared, own


@program
def sends_and_recvs():
    first, second = torch.zeros(2), torch.zeros(2)
    sending = dist.isend(mine(), after, tag=3)
    source = dist.recv(first, tag=3)
    sending.wait()
    batch = [dist.P2POp(dist.isend, mine(), before), dist.P2POp(dist.irecv, second, after)]
    return source, [work.wait() for work in dist.batch_isend_irecv(batch)], first, second


@program
def result_after_wait():
    total = 0
    for _ in range(300):
        work = dist.all_reduce(mine(), async_op=True)
        work.wait()
        total += work.result()[0]
    return total


@program
def futures():
    future = dist.all_reduce(mine(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0] * 2).wait()


@program
def functional_collectives():
    pending = [functional.all_reduce(mine() * n, "sum", dist.group.WORLD) for n in range(3)]
    return [each + 0 for each in pending]


@program
def subgroups():
    pair, out = dist.new_group([0, 1]), mine()
    if rank < 2:
        dist.all_reduce(out, group=pair)
    return dist.get_rank(pair), out


@program
def group_destroyed_with_a_call_pending():
    first, second, outs = dist.new_group(), dist.new_group(), [mine(), mine()]
    time.sleep(0.3 if rank else 0)
    work = dist.all_reduce(outs[0], group=first, async_op=True)
    dist.destroy_process_group(first)
    del first
    dist.all_reduce(outs[1], group=second)
    work.wait()
    return outs


@program
def group_built_by_hand():
    store = dist.PrefixStore("side", dist.distributed_c10d._get_default_store())
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size))
    dist.all_reduce(out := mine(), group=group)
    KEPT.append(group)
    return out


@program
def root_out_of_range():
    dist.broadcast(mine(), size + 5)


@program
def late_for_a_monitored_barrier():
    # Plain gloo now and then fails to tell a late rank that the root gave up. It then times out.
    group = dist.new_group(timeout=timedelta(seconds=20))
    store = dist.distributed_c10d._get_default_store()
    if rank:
        store.wait(["gave up"])
    try:
        dist.monitored_barrier(group, timeout=timedelta(seconds=0.2))
    finally:
        store.set("gave up", "")


@program
def call_from_a_daemon_thread():
    side, out = dist.new_group(), mine()

    def report():
        time.sleep(0.5 * (rank == 0))  # long enough for a false cycle to be reported
        dist.all_reduce(out, group=side)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    if rank:
        thread.join()
    dist.barrier()
    thread.join()
    return out


@program
def future_of_its_own():
    out = torch.zeros(2)
    if rank == 0:
        answer, batch = dist.irecv(out, 1), torch.futures.Future()
        threading.Timer(0.5, batch.set_result, [mine()]).start()
        dist.send(batch.wait(), 1)
        answer.wait()
    elif rank == 1:
        dist.recv(out, 0)
        dist.send(out + 1, 0)
    return out


@program
def profiled():
    with torch.profiler.profile() as profile:
        time.sleep(0.1 * rank)
        dist.all_reduce(mine())
    return sum(event.name == "gloo:all_reduce" for event in profile.events())


@program
def ddp_with_uneven_data():
    model = ddp()
    with Join([model]):
        for _ in range(2 + rank):
            model(mine()).sum().backward()
    return model.module.weight.grad


@program
def ddp_with_a_comm_hook():
    model = ddp(find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    for _ in range(3):
        model(mine()).sum().backward()
    return model.module.weight.grad


@program
def tensors_are_let_go():
    def poll(work):
        while not work.is_completed():
            time.sleep(0.001)

    kept = {}
    ways = {"future": lambda work: work.get_future().wait(), "poll": poll, "never": id}
    for way, finish in ways.items():
        tensors = weakref.WeakSet()
        for _ in range(60):
            tensors.add((tensor := mine()).untyped_storage())
            finish(dist.all_reduce(tensor, async_op=True))
        dist.barrier()
        deadline = time.monotonic() + 10  # the threads that saw them finish may hold the last few
        while len(tensors) > 5 and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.05)  # gloo's threads need the GIL for each tensor that they free
        kept[way] = len(tensors) > 5
    return kept


def outcome(run):
    try:
        return run()
    except Exception as error:
        return "raised " + ("RuntimeError" if isinstance(error, RuntimeError) else "another error")


KEPT = []
if __name__ == "__main__":
    folder = Path(sys.argv[1], str(rank))
    folder.mkdir()
    dist.init_process_group("gloo")
    results = {name: outcome(run) for name, run in PROGRAMS.items()}
    (folder / "results.json").write_text(json.dumps(results, default=lambda each: each.tolist()))
    dist.barrier()
    dist.destroy_process_group()

    # These are left to the standard library's exit handlers.
    target = logging.FileHandler(folder / "log")
    logging.getLogger("buffered").addHandler(logging.handlers.MemoryHandler(9, target=target))
    logging.getLogger("buffered").warning("kept")
    scratch = tempfile.TemporaryDirectory(dir=folder)
    weakref.finalize(scratch, (folder / "finalized").touch)
