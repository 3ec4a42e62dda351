"""argument-mismatch []: one rank of a ring sends a shorter message."""

import torch
import torch.distributed as dist
from job import FIXED, rank, world_size

message = torch.ones(3 if rank == 0 and not FIXED else 4).cuda()
send = dist.P2POp(dist.isend, message, (rank + 1) % world_size)
recv = dist.P2POp(dist.irecv, torch.empty(4).cuda(), (rank - 1) % world_size)
for work in dist.batch_isend_irecv([send, recv]):  # ranks 0,1
    work.wait()
