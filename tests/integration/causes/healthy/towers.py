"""A model with SyncBatchNorm and branches in its forward, under Join with uneven data."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Towers(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.norm = norm(4)
        self.head = nn.Linear(4, 1)

    def forward(self, batch):
        hidden = batch.clone()
        for layer in self.layers:
            hidden += layer(batch)
        if self.training:
            hidden += self.norm(batch)
        return self.head(hidden)


def fit(model, batches):
    for batch in batches:
        loss = model(batch).mean()
        loss.backward()
        model.zero_grad()


warm_up = DistributedDataParallel(Towers(nn.LayerNorm))
with warm_up.join():
    for sample in torch.randn(2 + dist.get_rank(), 2, 4):
        warm_up(sample).mean().backward()
synced = DistributedDataParallel(Towers(nn.SyncBatchNorm))
for _epoch in range(2):
    fit(synced, torch.randn(3, 2, 4))
    dist.barrier()
