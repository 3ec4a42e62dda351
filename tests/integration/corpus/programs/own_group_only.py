"""group-mismatch []: each rank creates only the group that it is in."""

import torch.distributed as dist
from job import FIXED, rank

for members in [0, 1], [2, 3]:
    if FIXED or rank in members:  # cause
        group = dist.new_group(members)  # ranks 0,1,2,3
    if rank in members:
        mine = group
dist.barrier(mine)
