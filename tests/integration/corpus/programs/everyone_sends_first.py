"""wait-cycle []: a ring in which every rank sends before it receives."""

import torch
import torch.distributed as dist
from job import FIXED, rank, world_size

right, left = (rank + 1) % world_size, (rank - 1) % world_size
if FIXED and rank % 2:
    dist.recv(torch.empty(2).cuda(), left)
    dist.send(torch.ones(2).cuda(), right)
else:
    dist.send(torch.ones(2).cuda(), right)  # ranks 0,1,2,3
    dist.recv(torch.empty(2).cuda(), left)
