"""Quantized experts under transformers' expert parallelism, whose plans name the float weights."""

from typing import Any

from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

from .codes import Codes
from .expert_weights import codes_of, is_experts


def shard_codes(module: Any, mesh: Any) -> None:
    """Does to the codes of an experts module what the style `grouped_gemm` does to float weights."""
    for codes in codes_of(module).values() if is_experts(module) else ():
        if not isinstance(codes, Codes):
            raise RuntimeError("ep_size: these experts hold their codes as buffers; save_pretrained and load them")
        count = codes.data.shape[0]
        if count % mesh.size():
            raise ValueError(f"ep_size: {count} experts cannot be divided evenly among {mesh.size()} ranks")
        codes.shard(mesh)
        module.num_experts = count // mesh.size()
        module._is_expert_parallel = True


def without_codes(model: Any, plan: dict[str, str], plan_name: str) -> dict[str, str]:
    """The rules of a plan that are left for transformers. It refuses those that would cut inside an expert."""
    served: dict[str, str] = {}
    for path, module in model.named_modules():
        if is_experts(module) and (names := codes_of(module)):
            path = replace_layer_number_by_wildcard(path)
            served |= {f"{path}.{name}": "grouped_gemm" for name in names} | {path: "ep_dispatch_experts"}
    for name, style in plan.items():
        if plan_name != "fsdp_plan" and served.get(name, style) != style:
            raise ValueError(f"{plan_name}: quantized experts are sharded by ep_size, got {style!r} for {name}")
    return {name: style for name, style in plan.items() if served.get(name) != "grouped_gemm"}
