"""The private parts of torch that branching relies on, each with its reason."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Pytrees have no public module that Dynamo, export and `torch.func` all share.
from torch.utils import _pytree as pytree

from .._torch_private import in_transform


def name_for_export(named_tuple: type, name: str) -> None:
    """`torch.export.save` refuses a program that returns a named tuple without a registered name."""
    pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def unknown_size() -> int:
    """In a fake implementation, a size that depends on data.

    The public `new_dynamic_size` breaks the graph unless the user sets `fullgraph` or a flag of Dynamo's.
    """
    context = torch.library.get_ctx()
    if context._shape_env is None:
        return context.new_dynamic_size()  # type: ignore[return-value]  # Raises torch's usual error.
    size = context._shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def split_for_editing(fresh: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    """Splits a tensor that nothing else refers to into pieces that may be edited in place, as by `ReLU(inplace=True)`.

    Autograd forbids that for the views of `split`. The undocumented variant shares memory without making views, but has
    no rule for `vmap`. A compiler removes the copies.
    """
    if torch.compiler.is_compiling() or in_transform():
        return [piece.clone() for piece in fresh.split_with_sizes(lengths)]
    return fresh.unsafe_split_with_sizes(lengths)
