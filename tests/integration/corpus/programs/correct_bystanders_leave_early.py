"""Ranks that are not in a group destroy theirs and exit while it still works."""

import sys

import torch
import torch.distributed as dist
from job import rank

import ddpkit

pair = dist.new_group([1, 2])
if rank not in (1, 2):
    dist.destroy_process_group()
    sys.exit()
for _ in range(3):
    ddpkit.sleep(rank)
    dist.all_reduce(torch.ones(1).cuda(), group=pair)
