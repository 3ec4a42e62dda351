"""missing-collective []: the first stage sends a micro-batch less than the second expects."""

import torch.distributed as dist
from job import FIXED, batches, rank, world_size

for batch in batches(2 if rank == 0 and not FIXED else 3):  # cause
    if rank > 0:
        dist.recv(batch, rank - 1)  # ranks 1
    if rank < world_size - 1:
        dist.send(batch, rank + 1)
dist.destroy_process_group()  # ranks 0
