"""A transformers model with quantized experts under expert parallelism and FSDP2, against the same model unsharded."""

import contextlib
import functools
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DistributedConfig

from ops.adapters.peft import add_lora, load_lora
from ops.adapters.transformers import quantize_experts
from tests.adapters.transformers_models import tiny_model

TOKENS = torch.arange(3, 39).view(4, 9)
SCHEMES = {
    "mixtral": {"format": "uint4", "group_size": 16, "symmetric": False},
    "gpt_oss": {"format": "float8_e4m3fn"},
}
LAYOUTS = {
    "expert parallelism": {"tp_size": 2, "ep_size": 2},
    "FSDP2": {"fsdp_size": 2},
    "both": {"fsdp_size": 2, "ep_size": 2},
}
load = AutoModelForCausalLM.from_pretrained
assert_alike = functools.partial(assert_close, rtol=1e-3, atol=1e-5)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)
        try:
            yield Path(names[0])
        finally:
            dist.barrier()


def save(model, folder):
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()


def quantized(model_type, mesh):
    return quantize_experts(tiny_model(model_type), **SCHEMES[model_type]).to(mesh.device_type)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_tokens(mesh, is_data_parallel):
    return (TOKENS.chunk(2)[mesh.get_rank()] if is_data_parallel else TOKENS).to(mesh.device_type)


def gradients(model, tokens):
    model.train()(tokens, labels=tokens).loss.backward()
    return {name: whole(weight.grad) for name, weight in model.named_parameters() if weight.requires_grad}


def assert_holds_half(model):
    parts = [part for name, part in model.named_parameters() if ".quantized_" in name]
    assert parts
    assert all(2 * part.to_local().untyped_storage().nbytes() == part.numel() * part.element_size() for part in parts)


def assert_works_like(model, expected, mesh, is_data_parallel):
    tokens = own_tokens(mesh, is_data_parallel)
    assert_alike(gradients(model, tokens), gradients(expected, own_tokens(mesh, False)))
    assert_holds_half(model)
    with torch.no_grad():
        assert_alike(model.eval()(tokens).logits, expected.eval()(tokens).logits)
    assert torch.equal(*(each.generate(tokens, max_new_tokens=2, min_new_tokens=2) for each in (model, expected)))


def loaded_in_shards(model_type, layout, mesh):
    expected = quantized(model_type, mesh)
    with shared_folder() as folder:
        save(expected, folder / "first")
        model = load(folder / "first", distributed_config=DistributedConfig(**LAYOUTS[layout]))
        assert_holds_half(model)
        assert_works_like(model, expected, mesh, "fsdp_size" in LAYOUTS[layout])
        save(model, folder / "second")
        assert_close(load(folder / "second").state_dict(), expected.cpu().state_dict(), rtol=0, atol=0)
        assert b'experts.down_proj"' in (folder / "second/model.safetensors").read_bytes()  # The stub.


def quantized_in_shards(mesh):
    with shared_folder() as folder:
        save(tiny_model("gpt_oss"), folder / "floats")
        model = load(folder / "floats", distributed_config=DistributedConfig(**LAYOUTS["expert parallelism"]))
        expected = quantized("gpt_oss", mesh)
        assert_works_like(quantize_experts(model, **SCHEMES["gpt_oss"]), expected, mesh, False)
        save(model, folder / "codes")
        assert_close(load(folder / "codes").state_dict(), expected.cpu().state_dict(), rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="quantize them first, then shard"):
            quantize_experts(load(folder / "floats", distributed_config=DistributedConfig(**LAYOUTS["FSDP2"])))
        plan = {"model.layers.*.mlp.experts": "moe_tp_experts"}
        with pytest.raises(ValueError, match="quantized experts are sharded by ep_size"):
            load(folder / "codes", distributed_config=DistributedConfig(tp_size=2, tp_plan=plan))


def lora_config():
    weights = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.LoraConfig(r=2, target_modules=[], target_parameters=weights, init_lora_weights=False)


def with_lora(has_codes, layout, mesh):
    """An adapter is whole on each rank. Its gradients are averaged over the ranks, as `Trainer` does."""

    def base():
        return quantized("mixtral", mesh) if has_codes else tiny_model("mixtral").to(mesh.device_type)

    def in_shards():
        return load(folder / "base", distributed_config=DistributedConfig(**LAYOUTS[layout]))

    with shared_folder() as folder:
        save(base(), folder / "base")
        model = in_shards()
        torch.manual_seed(mesh.get_rank() if "ep_size" in LAYOUTS[layout] else 0)
        model = add_lora(model, lora_config())
        save(model, folder / "adapter")
        expected = load_lora(base(), folder / "adapter", is_trainable=True)
        served = load_lora(in_shards(), folder / "adapter")
    tokens = own_tokens(mesh, "fsdp_size" in LAYOUTS[layout])
    with torch.no_grad():
        assert_alike(served(tokens).logits, expected.eval()(tokens).logits)
    actual = gradients(model, tokens)
    if layout == "FSDP2":
        for grad in actual.values():
            dist.all_reduce(grad.div_(2))
    assert len(actual) == 8
    assert_alike(actual, gradients(expected, own_tokens(mesh, False)))


def sharded_by_hand(mesh):
    def adapted():
        return add_lora(quantized("mixtral", mesh), lora_config())

    def sharded(**options):
        model = adapted()
        for module in (*model.base_model.model.model.layers, model.base_model.model):
            fully_shard(module, mesh=mesh, **options)
        return model

    model = sharded()
    assert_alike(gradients(model, own_tokens(mesh, True)), gradients(adapted(), own_tokens(mesh, False)))
    assert_holds_half(model)
    tokens = own_tokens(mesh, True)
    loss = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16))(tokens, labels=tokens).loss
    loss.backward()
    assert_close(loss, adapted()(tokens, labels=tokens).loss, rtol=0.02, atol=0)


CHECKS = {
    **{
        f"{model_type} under {layout}": functools.partial(loaded_in_shards, model_type, layout)
        for model_type in SCHEMES
        for layout in LAYOUTS
    },
    **{
        f"LoRA on {name} under {layout}": functools.partial(with_lora, name == "codes", layout)
        for name in ("codes", "floats")
        for layout in LAYOUTS
    },
    "quantized after it is sharded": quantized_in_shards,
    "fully_shard over codes and an adapter": sharded_by_hand,
}
