"""argument-mismatch [2]: the loss ignores a head on one rank, so its backward does not run."""

from job import FIXED, batches, ddp, rank
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4))
        self.boxes = nn.Sequential(nn.Linear(4, 6), nn.SyncBatchNorm(6))

    def forward(self, batch):
        features = self.trunk(batch)
        return features, self.boxes(features)


classes, boxes = ddp(Detector())(batches()[0])
loss = classes.sum()
if rank != 2:  # cause
    loss = loss + boxes.sum()
elif FIXED:
    loss = loss + 0 * boxes.sum()
loss.backward()  # ranks 0,1,2,3
