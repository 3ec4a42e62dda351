"""Rank 0 makes its last call from an exit handler."""

import atexit

import torch.distributed as dist
from job import rank

if rank == 0:
    atexit.register(dist.barrier)
else:
    dist.barrier()
