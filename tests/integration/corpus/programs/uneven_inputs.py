"""missing-collective [3]: one rank has a batch more than the others."""

import torch.distributed as dist
from job import FIXED, batches, ddp, rank

model = ddp()
with model.join(enable=FIXED):
    for batch in batches(3 + (rank == 3)):  # cause
        model(batch).sum().backward()  # ranks 3
dist.destroy_process_group()  # ranks 0,1,2
