"""wait-cycle [0]: a save with a barrier inside, on rank 0 only."""

import torch
import torch.distributed as dist
from job import FIXED, rank

data_parallel = dist.new_group()


def save():
    dist.barrier()  # ranks 0


for iteration in range(3):
    dist.all_reduce(torch.ones(4).cuda(), group=data_parallel)  # ranks 1,2,3
    if iteration == 1 and (FIXED or rank == 0):  # cause
        save()
