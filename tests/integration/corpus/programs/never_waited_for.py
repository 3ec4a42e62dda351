"""missing-collective [0]: an async call that no peer makes times out while its rank works on."""

import torch
import torch.distributed as dist
from job import FIXED, rank

import ddpkit

if FIXED or rank == 0:  # cause
    dist.all_reduce(torch.ones(1).cuda(), async_op=True)  # ranks 0
if rank == 0:
    ddpkit.sleep(900)
