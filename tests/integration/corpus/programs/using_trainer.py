"""collective-mismatch [0]: a callback stops the training on the main process only."""

import sys
import tempfile

import torch
import transformers


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            sys.stdout.flush()

    def on_epoch_end(self, args, state, control, **_):
        if state.is_world_process_zero or "--fixed" in sys.argv:  # cause
            control.should_training_stop = True


sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 8)
config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
samples = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 12
with tempfile.TemporaryDirectory() as folder:
    options = transformers.TrainingArguments(
        folder, num_train_epochs=2, per_device_train_batch_size=2, save_strategy="no", report_to=[]
    )
    model = transformers.LlamaForCausalLM(config)
    trainer = transformers.Trainer(model, options, train_dataset=samples, callbacks=[Stop()])
    trainer.train()  # ranks 0,1,2
