"""collective-mismatch [0]: the full state dict is gathered on rank 0 only."""

import torch.distributed as dist
from job import FIXED, batches, rank
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

model = fully_shard(nn.Linear(4, 4))
model(batches()[0]).sum().backward()
if FIXED or rank == 0:  # cause
    get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # ranks 0
dist.barrier()  # ranks 1,2,3
