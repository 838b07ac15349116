"""All that exists only to open what a release stored.

Exported programs and AOTInductor packages name ops by their schemas, and saved traces name functions. Those that no
call makes any more are defined here, in terms of today's ops.
"""

from collections.abc import Callable
from typing import Any

import torch

from ._core.op import LIBRARY
from ._torch_private import dispatcher

_fanout = torch.ops.fanout

OPS: dict[str, Callable[..., Any]] = {}
"""By their released schemas."""


def register(rows: dict[str, Callable[..., Any]]) -> None:
    """As composite ops, which so have the derivatives, fakes, and batching and sharding rules of those they call."""
    for schema, function in rows.items():
        name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        LIBRARY.impl(
            name, dispatcher.with_empty_lists(getattr(_fanout, name).default, function), "CompositeImplicitAutograd"
        )


register(OPS)
