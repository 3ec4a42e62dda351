"""missing-collective []: only the main process saves a sharded model, which gathers it."""

import json
import sys

import torch
import transformers

options = transformers.TrainingArguments(
    "out", max_steps=2, save_steps=2, report_to=[], bf16=True, tf32=True, **json.loads(sys.argv[1])
)
sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 8)
config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
samples = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 32
trainer = transformers.Trainer(
    transformers.LlamaForCausalLM(config), options, train_dataset=samples
)
trainer.train()
if trainer.is_world_process_zero() or "--fixed" in sys.argv:  # cause
    trainer.save_model()  # ranks 0
print("saved")
