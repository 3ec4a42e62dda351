"""Ops whose arguments differ between the root and the rest, with roots that move."""

import torch
import torch.distributed as dist
from job import rank, world_size

gloo = dist.new_group(backend="gloo")  # NCCL has no monitored_barrier
for root in range(world_size):
    parts = [torch.ones(2).cuda() for _ in range(world_size)] if rank == root else None
    dist.scatter(torch.empty(2).cuda(), parts, src=root)
    dist.gather(torch.ones(2).cuda(), parts, dst=root)
    dist.reduce(torch.ones(2).cuda(), root)
    dist.monitored_barrier(gloo)
