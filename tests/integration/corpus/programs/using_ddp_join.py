"""collective-mismatch [2]: Join does not stand in for the user's own collectives."""

import torch.distributed as dist
from job import FIXED, batches, ddp, rank
from torch import nn
from torch.distributed.algorithms.join import Join

model = ddp(nn.Linear(4, 4), nn.BatchNorm1d(4))
with Join([model], divide_by_initial_world_size=False):  # ranks 0,1
    for batch in batches(4 if rank == 2 else 2):  # cause
        if not FIXED:
            dist.barrier()  # ranks 2
        model(batch).sum().backward()
