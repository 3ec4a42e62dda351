"""A job on a back end like NCCL, which hangs in the way that its first argument names."""

import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[2]))
dist.init_process_group("gloo")
import gpu_like  # noqa: E402  (it goes under the tap, which is there only now)

rank, x = dist.get_rank(), torch.ones(1)
groups = [dist.new_group(), dist.new_group()]
if sys.argv[1] == "orders":
    for group in reversed(groups) if rank == 2 else groups:
        dist.all_reduce(x, group=group)
elif rank == 2:
    threading.Event().wait()
elif sys.argv[1] == "batch":
    gpu_like.exchange(
        (dist.isend, x, 1 - rank), (dist.irecv, x + 1, 1 - rank), (dist.irecv, x + 2, 2)
    )
else:
    dist.all_reduce(x)
    gpu_like.queued[-1].result_future.set_result(gpu_like.TIMEOUT)
gpu_like.item(x)
