"""rank-failed [1]: one rank raises, and its peers wait in backward."""

import torch.distributed as dist
from job import FIXED, batches, ddp, rank

model = ddp()
try:
    for iteration, batch in enumerate(batches()):
        if (rank, iteration) == (1, 2) and not FIXED:
            raise ValueError("a bad sample")  # ranks 1
        model(batch).sum().backward()  # ranks 0,2,3
finally:
    dist.destroy_process_group()
