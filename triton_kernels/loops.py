"""A `for` loop over bounds that are known only at run time, on a GPU and in the interpreter."""

from typing import Any

import triton.language as tl

from .launch import INTERPRETED


def _interpreted_steps(*bounds: Any) -> range:
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


# Triton 3.6 cannot interpret `range` over a tensor with numpy 2.4, and the compiler does not pipeline a `while`.
steps: Any = _interpreted_steps if INTERPRETED else tl.range
