"""collective-mismatch [3]: no token reaches one expert on one rank, so its bucket never fills."""

import torch.distributed as dist
from job import FIXED, batches, ddp, rank
from torch import nn


class Mixture(nn.ModuleList):
    def forward(self, batch):
        return sum(expert(batch) for expert in self[: 1 if rank == 3 else 2])  # cause


model = ddp(Mixture([nn.Linear(4, 4), nn.Linear(4, 4)]), find_unused_parameters=FIXED)
model(batches()[0]).sum().backward()  # ranks 0,1,2
dist.barrier()  # ranks 3
