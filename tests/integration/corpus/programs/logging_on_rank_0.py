"""missing-collective [0]: a synced metric under `if rank == 0`."""

import torch
import torch.distributed as dist
from job import FIXED, rank

loss = torch.ones(1).cuda()
dist.barrier()
if FIXED or rank == 0:  # cause
    dist.all_reduce(loss)  # ranks 0
dist.destroy_process_group()  # ranks 1,2,3
