"""Running a script that was written for GPUs on the CPU: gloo for NCCL, the CPU for CUDA.

The script and its libraries are told that there are GPUs, so they take the path that they take
there. What they send to a GPU lands on the CPU. torch itself is told the truth.
"""

import os

from ddpkit.rank import internals
from ddpkit.rank.calls import backends
from ddpkit.rank.cpu import tracking
from ddpkit.rank.cpu.arithmetic import track_arithmetic
from ddpkit.rank.cpu.deepspeed import swap_deepspeed
from ddpkit.rank.cpu.device_tests import watch_device_tests
from ddpkit.rank.cpu.devices import swap_devices
from ddpkit.rank.cpu.gpus import Gpus
from ddpkit.rank.cpu.groups import swap_groups
from ddpkit.rank.cpu.host import Host
from ddpkit.rank.cpu.lightning import match_lightning_devices
from ddpkit.rank.cpu.nccl import NcclStandIn
from ddpkit.rank.cpu.tensors import swap_tensors
from ddpkit.rank.cpu.workers import swap_workers
from ddpkit.rank.cpu.wrappers import swap_wrappers


def swap_cuda_for_cpu(host: Host) -> None:
    gpus = Gpus(host.gpu_count, int(os.environ["LOCAL_RANK"]))
    _swap_torch(gpus)
    swap_deepspeed(gpus)
    match_lightning_devices(host, gpus)
    watch_device_tests(host.warn)
    track_arithmetic()
    backends.stand_in = NcclStandIn()


def swap_in_worker(count: int, current: int) -> None:
    internals.hide_from_compiler()
    tracking.stop()  # nothing here watches what is asked of a tensor
    _swap_torch(Gpus(count, current))


def _swap_torch(gpus: Gpus) -> None:
    gpus.hide_real_ones()
    swap_tensors()
    swap_groups()
    swap_wrappers()
    swap_devices(gpus)
    swap_workers(gpus.count, gpus.local_rank)
