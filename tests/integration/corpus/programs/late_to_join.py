"""startup [2]: the ranks start further apart than the timeout."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist

import ddpkit

if os.environ["RANK"] == "2":  # cause
    ddpkit.sleep(900)  # ranks 2
timeout = timedelta(hours=1) if "--fixed" in sys.argv else None
dist.init_process_group("nccl", timeout=timeout)  # ranks 0,1,3
dist.barrier()
