"""startup [2, 3]: ranks of a second node pass their local rank."""

import os
import sys

import torch.distributed as dist

rank = int(os.environ["RANK"])
given = rank if "--fixed" in sys.argv else rank % 2
dist.init_process_group("nccl", rank=given, world_size=4)  # ranks 0,1,2,3
