"""Some scripts end with os._exit(0), to skip a slow shutdown."""

import os

import torch.distributed as dist
from job import rank

dist.barrier()
dist.destroy_process_group()
if rank % 2:
    os._exit(0)
