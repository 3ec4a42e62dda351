"""The "rank 0 first" idiom pairs barriers from different lines."""

import torch
import torch.distributed as dist
from job import rank

import ddpkit

if rank != 0:
    dist.barrier()
ddpkit.sleep(200 if rank == 0 else 1)
if rank == 0:
    dist.barrier()
dist.all_reduce(torch.ones(1).cuda())
