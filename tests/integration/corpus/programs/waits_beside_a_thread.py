"""missing-collective [0]: an idle thread pool does not hide that the peers have gone."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist
from job import FIXED, rank

writer = ThreadPoolExecutor()
writer.submit(int).result()
if FIXED or rank == 0:  # cause
    dist.barrier()  # ranks 0
dist.destroy_process_group()  # ranks 1,2,3
