"""argument-mismatch [2]: a rank with no samples reports an integer zero."""

import torch
import torch.distributed as dist
from job import FIXED, rank

total = torch.tensor(sum([] if rank == 2 else [0.5]), dtype=torch.float32 if FIXED else None).cuda()
dist.all_reduce(total)  # ranks 0,1,2,3
