"""collective-mismatch [0]: rank 0 validates through the DDP wrapper."""

import torch
import torch.distributed as dist
from job import FIXED, batches, ddp, rank
from torch import nn

model = ddp(nn.Linear(4, 4), nn.BatchNorm1d(4))
for batch in batches():
    model(batch).sum().backward()
    if rank == 0:  # cause
        with torch.no_grad():
            (model.module if FIXED else model)(batch)  # ranks 0
    dist.barrier()  # ranks 1,2,3
