"""How a public function joins the suite in `tests/ops/test_contract.py`: through `CALLS` in its family's `calls.py`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Call:
    """One way to call a public function.

    `inputs(size)` makes CPU tensors that grow with `size`, which is 0 or at least 5, and `function(*inputs)` returns a
    pytree of plain tensors. Gradients are taken of, and `vmap` maps over, the floating-point inputs.

    Attributes:
        sizes_by_values: Whether it reads sizes from values in Python, which some tracers cannot follow.
        refuses_jit_trace: Whether that tracer alone cannot follow it.
        cast: `cast(inputs, dtype)` gives the inputs as autocast to `dtype` leaves them.
    """

    name: str
    function: Callable
    inputs: Callable
    differentiable: bool = True
    twice_differentiable: bool = True
    returns_view: bool = False
    sizes_by_values: bool = False
    refuses_jit_trace: bool = False
    cast: Callable = lambda inputs, dtype: inputs


def all_calls():
    paths = sorted(Path(__file__).parents[1].glob("ops/*/calls.py"))
    return [call for path in paths for call in importlib.import_module(f"tests.ops.{path.parent.name}.calls").CALLS]
