"""collective-mismatch [1]: one rank catches an error in the loss, and goes on to the next batch."""

import torch
from job import FIXED, batches, ddp, rank
from torch import nn

model = ddp(nn.Linear(4, 4), nn.SyncBatchNorm(4))
for iteration, batch in enumerate(batches()):
    output = model(batch)  # ranks 1
    try:
        if (rank, iteration) == (1, 1):
            raise torch.OutOfMemoryError("a crowded image")  # cause
        loss = output.sum()
    except torch.OutOfMemoryError:
        if not FIXED:
            continue
        loss = 0 * output.sum()
    loss.backward()  # ranks 0,2,3
