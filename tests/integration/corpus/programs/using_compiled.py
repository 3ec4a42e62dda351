"""collective-mismatch [1]: a compiled DDP model, and a batch less."""

import torch
import torch.distributed as dist
from job import FIXED, batches, ddp, rank, world_size


@torch.compile(backend="aot_eager", fullgraph=True)
def mean_over_ranks(loss):
    total = loss + torch.zeros(1, device=loss.device)
    dist.all_reduce(total)
    return total / world_size


model = torch.compile(ddp(), backend="aot_eager")
assert mean_over_ranks(torch.tensor([float(rank)])) == 1
for batch in batches(2 if rank == 1 and not FIXED else 3):  # cause
    model(batch).sum().backward()  # ranks 0,2
dist.barrier()  # ranks 1
