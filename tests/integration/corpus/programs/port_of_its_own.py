"""startup []: each rank picks a port for itself."""

import os
import sys

import torch.distributed as dist

if "--fixed" not in sys.argv:
    os.environ["MASTER_PORT"] = str(29500 + int(os.environ["RANK"]))
dist.init_process_group("nccl")  # ranks 0,1,2,3
