"""collective-mismatch [1]: a static graph, and a batch less."""

import torch.distributed as dist
from job import FIXED, batches, ddp, rank

model = ddp(static_graph=True)
for batch in batches(3 if rank == 1 and not FIXED else 4):  # cause
    model(batch).sum().backward()  # ranks 0,2
dist.barrier()  # ranks 1
