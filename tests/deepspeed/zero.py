"""collective-mismatch [0]: rank 0 saves a checkpoint alone."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

config = {
    "train_micro_batch_size_per_gpu": 2,
    "fp16": {"enabled": True, "initial_scale_power": 4},
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    "zero_optimization": {"stage": int(sys.argv[1]), "overlap_comm": True},
}
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for batch in torch.randn(3, 2, 4).half().to(engine.local_rank):
    engine.backward(engine(batch).sum())
    engine.step()
if dist.get_rank() == 0 or "--fixed" in sys.argv:  # cause
    engine.save_checkpoint("out")  # ranks 0
dist.all_reduce(torch.ones(1).cuda())  # ranks 1,2
