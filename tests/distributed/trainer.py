"""`Trainer` takes the same step on an adapter over shards of codes as one process does."""

import functools
import os
from unittest import mock

import torch
from accelerate.state import AcceleratorState
from transformers import DistributedConfig, Trainer, TrainingArguments

from ops.adapters.peft import add_lora, load_lora

from .experts import LAYOUTS, TOKENS, assert_alike, gradients, load, lora_config, quantized, save, shared_folder


def trained(layout, mesh):
    rank = str(mesh.get_rank())
    as_torchrun = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with shared_folder() as folder, mock.patch.dict(os.environ, as_torchrun):
        save(quantized("mixtral", mesh), folder / "base")
        model = load(folder / "base", distributed_config=DistributedConfig(**LAYOUTS[layout]))
        torch.manual_seed(0)
        model = add_lora(model, lora_config())
        save(model, folder / "first")
        AcceleratorState._reset_state(reset_partial_state=True)
        arguments = TrainingArguments(
            folder,
            max_steps=1,
            per_device_train_batch_size=len(TOKENS) // 2,
            optim="sgd",
            learning_rate=1,
            max_grad_norm=0,
            save_only_model=True,
            use_cpu=mesh.device_type == "cpu",
        )
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]).train()
        torch.distributed.barrier()
        expected = load_lora(quantized("mixtral", mesh), folder / "first", is_trainable=True)
        saved = load_lora(quantized("mixtral", mesh), folder / "checkpoint-1")
    for name, grad in gradients(expected, TOKENS.to(mesh.device_type)).items():
        for each in (model, saved):
            assert_alike(expected.get_parameter(name) - each.get_parameter(name), grad)


# accelerate refuses a `tp_size` on the CPU.
CHECKS = {f"Trainer under {layout}": functools.partial(trained, layout) for layout in ("FSDP2", "both")}
