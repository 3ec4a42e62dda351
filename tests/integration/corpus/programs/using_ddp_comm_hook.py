"""argument-mismatch [0]: one rank compresses its gradients."""

from job import FIXED, batches, ddp, rank
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

model = ddp()
compresses = FIXED or rank == 0
hook = default_hooks.fp16_compress_hook if compresses else default_hooks.allreduce_hook
model.register_comm_hook(None, hook)
for batch in batches():
    model(batch).sum().backward()  # ranks 0,1,2
