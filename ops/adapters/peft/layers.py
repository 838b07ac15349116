"""peft's LoRA layer for one weight of an experts module, changed so that it never builds the weight's whole change."""

import contextlib
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor

from ..._torch_private.symbolic import holds
from ...experts.switch_linear import linear
from ...routing.route import Route
from ..transformers.expert_weights import LORA_LAYERS, codes_of
from ..transformers.options import NAME
from .stand_ins import stand_in_for_codes

_MOST_DENSE_ROWS = 16  # A matmul of so many rows with all of B takes about as long as transposing B.
CANNOT_MERGE = (
    "merge: quantized experts cannot take an adapter's change without rounding most of it away; "
    "keep the adapter beside them, or merge it into the float model and quantize that"
)


class ExpertParallel(NamedTuple):
    """The ranks that divide the experts. Each holds the whole adapter, and computes with its own experts' part.

    Attributes:
        batches: How many different batches these ranks have.
    """

    mesh: Any
    batches: int

    def broadcast(self, weight: Tensor) -> None:
        if not weight.is_meta:
            torch.distributed.broadcast(weight.detach(), group=self.mesh.get_group(), group_src=0)

    def own_experts(self, factor: Tensor) -> Tensor:
        return _ReduceGradient.apply(factor, self).chunk(self.mesh.size())[self.mesh.get_local_rank()]


class _ReduceGradient(torch.autograd.Function):
    """Gives every rank the gradient of all experts, as a mean over the batches."""

    @staticmethod
    def forward(ctx: Any, factor: Tensor, ranks: ExpertParallel) -> Tensor:
        ctx.ranks = ranks
        return factor.view_as(factor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = (grad / ctx.ranks.batches).contiguous()
        torch.distributed.all_reduce(grad, group=ctx.ranks.mesh.get_group())
        return grad, None


def _dense_product(index: Tensor, low_rank: Tensor, b: Tensor, gates: Tensor | None) -> Tensor:
    """For decoding. Each row gets zeros for the other experts, so that one matmul reads B where it lies."""
    is_chosen = index[..., None] == torch.arange(b.shape[1] // low_rank.shape[2], device=index.device)
    weights = (is_chosen if gates is None else gates[..., None].where(is_chosen, 0)).to(b.dtype)
    rows = low_rank.to(b.dtype)
    by_expert = rows[..., None] * weights[:, :, None] if gates is None else rows.mT @ weights
    return torch.nn.functional.linear(by_expert.flatten(-2), b).to(low_rank.dtype)


class ParamWrapper(lora.ParamWrapper):
    """It keeps peft's state, and the class name that peft looks for. The experts' forward calls `adapted`."""

    ranks: ExpertParallel | None = None
    dtype_of_floats: torch.dtype

    @staticmethod
    def adopt(layer: Any, ranks: ExpertParallel | None) -> None:
        """Makes one of peft's own layers this, in place. Its weight, or a stand-in for that, must be at hand."""
        layer.dtype_of_floats = layer.get_param().dtype
        layer.ranks = ranks
        layer.__class__ = ParamWrapper
        experts = layer.get_base_layer()
        vars(experts).setdefault(LORA_LAYERS, {})[layer.parameter_name] = layer  # Not as a child, which is a cycle.
        experts.config._experts_implementation = NAME

    def adapted(self, result: Tensor, index: Tensor, x: Tensor, gates: Tensor | None, routing: Route) -> Tensor:
        """Adds each active adapter's `scaling * B[expert] @ A[expert] @ x` to the result of the frozen projection.

        The factors stay in their own dtype, since the op rounds a weight to that of `x` as it reads it.
        """
        if self.disable_adapters or self.merged:
            return result
        x = x.to(result.dtype)
        for adapter in self.active_adapters:
            if adapter not in self.lora_A:
                continue
            a = self.lora_A[adapter].weight.unflatten(0, (self.num_experts, -1))
            b = self.lora_B[adapter].weight
            low_rank = linear(index, x, self._own(a), None, None, *routing) * self.scaling[adapter]
            rows = index.numel() if gates is None else index.shape[0]
            if self.ranks is None and not torch.is_grad_enabled() and holds(rows <= _MOST_DENSE_ROWS):
                result = result + _dense_product(index, low_rank, b, gates)
            else:  # peft's B has the experts innermost. Its transpose has each expert's columns contiguous.
                b = b.T.contiguous().unflatten(0, (-1, self.num_experts)).permute(1, 2, 0)
                result = result + linear(index, low_rank, self._own(b), None, gates, *routing)
        return result

    def _own(self, factor: Tensor) -> Tensor:
        return factor if self.ranks is None else self.ranks.own_experts(factor)

    def _activate_lora(self, active_adapters: list[str]) -> Any:
        """Another implementation of float experts gets peft's own way."""
        experts = self.get_base_layer()
        if experts.config._experts_implementation == NAME or codes_of(experts):
            return contextlib.nullcontext()
        return super()._activate_lora(active_adapters)

    def get_param(self) -> Tensor:
        experts = self.get_base_layer()
        if codes_of(experts):
            return stand_in_for_codes(experts, self.parameter_name, self.dtype_of_floats)
        return super().get_param()

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if codes_of(self.get_base_layer()):
            raise RuntimeError(CANNOT_MERGE)
        super().merge(safe_merge, adapter_names)

    def unmerge(self) -> None:
        if self.merged and codes_of(self.get_base_layer()):
            raise RuntimeError("unmerge: the experts were quantized after the adapter was merged into them")
        super().unmerge()

    def unload_and_optionally_merge_module(self, merge: bool, safe_merge: bool, adapter_names: list[str] | None) -> Any:
        """peft calls this on the outermost layer alone."""
        experts = super().unload_and_optionally_merge_module(merge, safe_merge, adapter_names)
        del vars(experts)[LORA_LAYERS]
        return experts
