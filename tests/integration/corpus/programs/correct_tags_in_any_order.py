"""Tags let messages be received in another order than they were sent."""

import torch
import torch.distributed as dist
from job import rank

gloo = dist.new_group(backend="gloo")  # NCCL ignores tags
if rank == 0:
    for work in [dist.isend(torch.ones(tag), 1, gloo, tag) for tag in (1, 2)]:
        work.wait()
elif rank == 1:
    for tag in 2, 1:
        dist.recv(torch.empty(tag), 0, gloo, tag)
