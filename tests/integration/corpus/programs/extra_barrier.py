"""missing-collective [0]: a barrier under `if rank == 0` puts every later one out of step."""

import torch.distributed as dist
from job import FIXED, rank

for epoch in range(3):
    if epoch == 1 and (FIXED or rank == 0):  # cause
        dist.barrier()  # ranks 0
    dist.barrier()  # ranks 0
dist.destroy_process_group()  # ranks 1,2,3
