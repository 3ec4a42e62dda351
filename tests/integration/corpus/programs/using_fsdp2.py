"""collective-mismatch [0]: rank 0 evaluates a sharded model alone."""

import torch
import torch.distributed as dist
from job import FIXED, batches, rank, world_size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cuda", (world_size,))
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to("cuda")
for module in *model, model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for batch in batches():
    model(batch).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
if FIXED or rank == 0:  # cause
    model(batch)  # ranks 0
dist.barrier()  # ranks 1,2
