"""collective-mismatch [0]: rank 0 gathers a sharded model's state alone."""

import torch
import torch.distributed as dist
from job import FIXED, batches, rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

device = torch.cuda.current_device()
model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=device, sync_module_states=True)
optimizer, scaler = torch.optim.AdamW(model.parameters()), ShardedGradScaler()
assert scaler.is_enabled()
for batch in batches():
    scaler.scale(model(batch).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
if FIXED or rank == 0:  # cause
    model.state_dict()  # ranks 0
dist.barrier()  # ranks 1,2
