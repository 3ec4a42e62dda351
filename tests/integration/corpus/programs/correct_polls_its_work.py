"""A rank that polls, and one that gives up on a wait and tries again."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from job import rank

if rank == 3:
    time.sleep(0.3)
work = dist.all_reduce(torch.ones(1).cuda(), async_op=True)
while not work.is_completed():
    try:
        work.wait(timedelta(milliseconds=50))
    except RuntimeError:
        time.sleep(0.01)
