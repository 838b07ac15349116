"""Every mixture whose floats transformers can shard by experts gives the same logits from shards of codes."""

import torch
from transformers import DistributedConfig

from ops.adapters.transformers import quantize_experts
from ops.adapters.transformers.expert_weights import experts_in
from tests.adapters.test_transformers_sweep import assert_alike, logits, mixtures, reference, sweep
from tests.adapters.transformers_models import tiny_model

from .experts import assert_holds_half, save, shared_folder


@torch.no_grad()
def check(task, model_type):
    def in_shards(folder):
        return type(model).from_pretrained(folder, distributed_config=DistributedConfig(2, {}, ep_size=2))

    with shared_folder() as folder:
        with reference():
            model = tiny_model(model_type, task)
            assert experts_in(model)
            save(model, folder / "floats")
            assert_alike(logits(in_shards(folder / "floats"), task, False), logits(model, task, False))
        save(quantize_experts(model, "int4"), folder / "codes")
        sharded = in_shards(folder / "codes")
        assert_alike(logits(sharded, task, False), logits(model, task, False))
        assert_holds_half(sharded)
    yield "right"


def every_mixture(mesh):
    assert len(sweep(check, mixtures())["right"]) >= 35


CHECKS = {"every mixture under expert parallelism": every_mixture}
