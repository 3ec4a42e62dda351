"""collective-mismatch [0]: no_sync on one rank only."""

from contextlib import nullcontext

import torch.distributed as dist
from job import FIXED, batches, ddp, rank

model = ddp()
for iteration, batch in enumerate(batches(4)):
    with model.no_sync() if iteration == 2 and (FIXED or rank == 0) else nullcontext():  # cause
        model(batch).sum().backward()  # ranks 1,2,3
dist.barrier()  # ranks 0
