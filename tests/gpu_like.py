"""A back end that returns to the host at once, as NCCL does, built on gloo.

Importing it turns a tapped rank's CPU into a GPU with one stream, for all_reduce, send and recv.
"""

import queue
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist

from ddpkit.rank import internals

SUCCESS, TIMEOUT = 0, 1
stream = queue.Queue()
queued = []  # C++ does not keep a Work's Python half alive
batch = None


class Queued(dist.Work):
    def __init__(self):
        super().__init__()
        self.result_future = torch.futures.Future()
        queued.append(self)

    def wait(self, timeout=None):
        return True  # as on NCCL, it only orders streams

    def get_future_result(self):
        return self.result_future


def item(x):
    stream.join()
    return x.item()


def enqueue(launches):
    work = Queued()
    stream.put((launches, work))
    return work


def submit(group, method, *args):
    gloo = dist.ProcessGroup.unbox(group)._get_backend(torch.device("cpu"))
    launch = (getattr(gloo, method), args)
    if batch is None:
        return enqueue([launch]).boxed()
    batch.append(launch)
    member = Queued()
    member.result_future.set_result(SUCCESS)  # a member's own Work means nothing
    return member.boxed()


def start_batch(group, device):
    global batch
    batch = []


def end_batch(group, device):
    global batch
    launches, batch = batch, None
    return enqueue(launches)


def run_stream():
    while True:
        launches, work = stream.get()
        for started in [method(*args) for method, args in launches]:
            started.wait()
        work.result_future.set_result(SUCCESS)
        stream.task_done()


def exchange(*calls):
    """What batch_isend_irecv does on NCCL. Each call is (isend or irecv, tensor, peer)."""
    with dist.distributed_c10d._coalescing_manager(None, torch.device("cpu"), async_ops=True):
        for function, tensor, peer in calls:
            function(tensor, peer)


def put_under_the_tap(wrapped, original):
    wrapped.__closure__[wrapped.__code__.co_freevars.index("original")].cell_contents = original


internals.CUDA_KEY = torch._C.DispatchKey.CPU
torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=0)
put_under_the_tap(dist.ProcessGroup._start_coalescing, start_batch)
put_under_the_tap(dist.ProcessGroup._end_coalescing, end_batch)
library = torch.library.Library("c10d", "IMPL")
library.impl("allreduce_", lambda xs, group, *_: (xs, submit(group, "allreduce", xs)), "CPU")
# NCCL ignores tags.
library.impl("send", lambda xs, group, peer, tag: submit(group, "send", xs, peer, 0), "CPU")
library.impl("recv_", lambda xs, group, peer, tag: submit(group, "recv", xs, peer, 0), "CPU")
threading.Thread(target=run_stream, daemon=True).start()
