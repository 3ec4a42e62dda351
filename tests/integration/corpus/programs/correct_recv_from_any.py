"""A server takes its workers' results in whatever order they come."""

import torch
import torch.distributed as dist
from job import rank, world_size

for _ in range(3):
    if rank == 0:
        for _ in range(world_size - 1):
            dist.send(torch.ones(1), dist.recv(torch.empty(1)))
    else:
        dist.send(torch.ones(1), 0)
        dist.recv(torch.empty(1), 0)
