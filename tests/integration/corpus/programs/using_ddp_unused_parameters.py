"""collective-mismatch [0]: the search for unused parameters does not make up for a backward."""

import torch.distributed as dist
from job import FIXED, batches, ddp, rank
from torch import nn


class Experts(nn.ModuleList):
    def forward(self, batch):
        return self[rank % 2](batch)


model = ddp(Experts([nn.Linear(4, 4), nn.Linear(4, 4)]), find_unused_parameters=True)
for batch in batches(3 if FIXED or rank else 2):  # cause
    model(batch).sum().backward()  # ranks 1,2
dist.barrier()  # ranks 0
