"""Async work on two groups, issued in different orders."""

import torch
import torch.distributed as dist
from job import rank

groups = [dist.new_group(), dist.new_group()]
order = groups if rank % 2 else groups[::-1]
for work in [dist.all_reduce(torch.ones(2).cuda(), group=group, async_op=True) for group in order]:
    work.wait()
