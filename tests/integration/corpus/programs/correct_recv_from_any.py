"""A server takes its workers' results in whatever order they come."""

import torch
import torch.distributed as dist
from job import rank, world_size

gloo = dist.new_group(backend="gloo")  # NCCL needs to know the sender
for _ in range(3):
    if rank == 0:
        for _ in range(world_size - 1):
            dist.send(torch.ones(1), dist.recv(torch.empty(1), group=gloo), gloo)
    else:
        dist.send(torch.ones(1), 0, gloo)
        dist.recv(torch.empty(1), 0, gloo)
