"""startup [1]: one rank finds no work, and exits before it joins."""

import os
import sys

import torch.distributed as dist

if os.environ["RANK"] == "1" and "--fixed" not in sys.argv:  # cause
    sys.exit()  # ranks 1
dist.init_process_group("nccl")  # ranks 0,2,3
dist.barrier()
