"""Running a script that was written for GPUs on the CPU: gloo for NCCL, the CPU for CUDA.

The script and its libraries are told that there are GPUs, so they take the path that they take
there. What they send to a GPU lands on the CPU. torch itself is told the truth.
"""

import os

from ddpkit.rank import internals
from ddpkit.rank.cpu.deepspeed import swap_deepspeed
from ddpkit.rank.cpu.device_tests import watch_device_tests
from ddpkit.rank.cpu.devices import Gpus, swap_devices
from ddpkit.rank.cpu.groups import swap_groups
from ddpkit.rank.cpu.host import Host
from ddpkit.rank.cpu.lightning import match_lightning_devices
from ddpkit.rank.cpu.tensors import swap_tensors
from ddpkit.rank.cpu.workers import swap_workers
from ddpkit.rank.cpu.wrappers import swap_wrappers


def swap_cuda_for_cpu(host: Host) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # there may be GPUs, only too few
    gpus = Gpus(host.gpu_count, int(os.environ["LOCAL_RANK"]))
    _swap_torch(gpus)
    swap_deepspeed(gpus)
    match_lightning_devices(host, gpus)
    watch_device_tests(host.warn)


def swap_in_worker(count: int, current: int) -> None:
    internals.hide_from_compiler()
    _swap_torch(Gpus(count, current))


def _swap_torch(gpus: Gpus) -> None:
    swap_tensors()
    swap_groups()
    swap_wrappers()
    swap_devices(gpus)
    swap_workers(gpus.count, gpus.current)
