"""`load_quantized` under expert parallelism and FSDP2, where each rank reads only its own experts."""

import functools

import torch.distributed as dist
from transformers import DistributedConfig

from ops.adapters.transformers import load_quantized
from tests.adapters.published_checkpoints import block_fp8, compressed, gpt_oss_mxfp4, publish
from tests.adapters.transformers_models import tiny_model

from .experts import LAYOUTS, assert_works_like, shared_folder

# A model type, and the maker of its files.
CHECKPOINTS = {
    "floats": ("mixtral", block_fp8),
    "block FP8": ("mixtral", lambda: block_fp8((16, 16))),
    "MXFP4": ("gpt_oss", gpt_oss_mxfp4),
    "W4A16": ("mixtral", lambda: compressed("W4A16_ASYM", group_size=16)),
}


def loaded_in_shards(checkpoint, layout, mesh):
    model_type, maker = CHECKPOINTS[checkpoint]
    with shared_folder() as folder:
        if dist.get_rank() == 0:
            publish(tiny_model(model_type), maker(), folder)
        dist.barrier()
        arguments = (folder / "floats", "int4") if checkpoint == "floats" else (folder / "codes",)
        model = load_quantized(*arguments, distributed_config=DistributedConfig(**LAYOUTS[layout]))
        expected = load_quantized(*arguments).to(mesh.device_type)
        assert_works_like(model, expected, mesh, "fsdp_size" in LAYOUTS[layout])


CHECKS = {
    f"loading: {checkpoint}, {layout}": functools.partial(loaded_in_shards, checkpoint, layout)
    for checkpoint in CHECKPOINTS
    for layout in LAYOUTS
}
