"""With use_local_synchronization, each rank may create its own group only."""

import torch
import torch.distributed as dist
from job import rank

pair = dist.new_group([0, 1] if rank < 2 else [2, 3], use_local_synchronization=True)
dist.all_reduce(torch.ones(1 + rank // 2).cuda(), group=pair)
dist.barrier()
