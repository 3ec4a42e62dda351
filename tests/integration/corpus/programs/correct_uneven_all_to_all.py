"""Every pair of ranks exchanges a different number of rows, some of them none."""

import torch
import torch.distributed as dist
from job import rank, world_size

sends = [(rank + 2 * peer) % 3 for peer in range(world_size)]
receives = [(peer + 2 * rank) % 3 for peer in range(world_size)]
output = torch.empty(sum(receives), 2).cuda()
dist.all_to_all_single(output, torch.full((sum(sends), 2), float(rank)).cuda(), receives, sends)
assert output[:, 0].tolist() == [peer for peer, rows in enumerate(receives) for _ in range(rows)]
