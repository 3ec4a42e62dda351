"""On rank 0 a thread makes the call, after the script's last line."""

import threading

import torch.distributed as dist
from job import rank

if rank == 0:
    threading.Timer(0.5, dist.barrier).start()
else:
    dist.barrier()
