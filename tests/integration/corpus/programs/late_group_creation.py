"""group-mismatch [3]: only the members create a group, while the others go on."""

import torch.distributed as dist
from job import FIXED, rank

if FIXED or rank < 3:  # cause
    trainers = dist.new_group([0, 1, 2])  # ranks 0,1,2
dist.barrier()  # ranks 3
