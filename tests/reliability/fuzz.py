"""Calls every public function with damaged arguments: `python -m tests.reliability.fuzz BACKEND CALLS [SEED]`.

A call gives the reference's values or raises one of the contract's errors, under any of the `CONDITIONS`. Inputs lie
against an unreadable page, so that a stray access of a CPU kernel kills the process, and the interpreter's accesses are
audited. New memory is poisoned.
"""

import collections
import ctypes
import dataclasses
import faulthandler
import inspect
import mmap
import os
import random
import sys
import traceback
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ops
from tests.support import audit
from tests.support.calls import all_calls
from tests.support.poison import poisoned_memory

from . import oracle
from .conditions import CONDITIONS

_METHODS = (ops.QTensor.from_codes, ops.QTensor.from_packed, ops.Edges.from_offsets)


def _origin(code):
    """`traced_whole` runs a copy of a function's code, which does not equal it."""
    return code.co_filename, code.co_qualname


PUBLIC = {
    _origin(inspect.unwrap(function).__code__): function
    for module in (ops, ops.compat)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name)) and name not in ("use_backend", "replace_aten", "install")
} | {_origin(inspect.unwrap(method).__code__): method for method in _METHODS}

NUMBERS = (-(2**63), -7, -1, 0, 1, 2, 3, 5, 64, 2**45, 2**62, 2**63 - 1)
ODD_VALUES = (
    None,
    "",
    "max",
    "int4",
    0.5,
    float("nan"),
    True,
    1j,
    (),
    [1],
    (2, -1),
    2**70,
    torch.tensor(1),
    torch.int8,
)
DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.uint32,
    torch.float8_e5m2,
    torch.complex64,
    torch.float16,
    torch.bfloat16,
)
_protect = ctypes.CDLL(None).mprotect


def valid_calls():
    """The public calls, with their arguments, that the contract's suite makes."""
    seen = []

    def profile(frame, event, _):
        if event == "call" and (function := PUBLIC.get(_origin(frame.f_code))):
            seen.append((function, {name: frame.f_locals[name] for name in inspect.signature(function).parameters}))

    with ops.use_backend("portable"):
        for call in all_calls():
            inputs = call.inputs(6)
            sys.setprofile(profile)
            try:
                call.function(*inputs)
            finally:
                sys.setprofile(None)
    return seen + extra_calls(seen)


def extra_calls(seen):
    """The functions that the suite leaves to tests of their own, or that are others under a second name."""
    arguments = {function.__name__: given for function, given in seen}
    like = {"segment_csr": "segment_max_csr", "gather_csr": "segment_max_csr"}
    q = ops.quantize(torch.randn(4, 5), "uint4", block_shape=(1, 4))
    parts = {name: getattr(q, name) for name in ("data", "scale", "zero_point", "format", "block_shape", "shape")}
    calls = [
        (ops.QTensor.from_packed, parts),
        (ops.empty_quantized, {"size": (4, 7), "qtensor": q}),
        (
            ops.Edges.from_offsets,
            {"source": torch.arange(6) % 4 - 1, "offsets": torch.tensor([1, 1, 5]), "num_sources": 3},
        ),
        (ops.switch, {"index": torch.tensor(1), "branches": (torch.clone, torch.clone), "operands": (torch.ones(2),)}),
    ]
    for function in PUBLIC.values():
        name = function.__name__
        if function.__module__ == "ops.compat" and name not in arguments:
            kin = {"csr": "segment_max_csr", "coo": "segment_coo"}.get(name[-3:], "scatter_max")
            model = arguments[like.get(name, kin)]
            parameters = inspect.signature(function).parameters
            given = {key: model.get(key, parameter.default) for key, parameter in parameters.items()}
            calls.append((function, given | ({"src": torch.randn(6, 3)} if name == "gather_csr" else {})))
    return calls


def against_a_guard_page(tensor, choose):
    if (
        tensor.device.type != "cpu"
        or tensor.layout != torch.strided
        or not tensor.is_contiguous()
        or not tensor.numel()
    ):
        return tensor
    inner = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        assert _protect(ctypes.c_void_p(memory.data_ptr() + page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + choose([0, inner - tensor.nbytes])
    # A storage of its own, as the interpreter copies whole storages.
    view = (ctypes.c_char * tensor.nbytes).from_address(memory.data_ptr() + start)
    view.owner = memory
    return torch.frombuffer(view, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def damage_tensor(tensor, choose):
    dim = choose(range(max(tensor.ndim, 1)))

    def with_odd_value():
        values = tensor.clone().flatten()
        odd = torch.tensor(choose([float("nan"), float("inf"), 0.0] if tensor.is_floating_point() else NUMBERS))
        values[choose(range(len(values)))] = odd.to(tensor.dtype)
        return values.view(tensor.shape)

    damages = [
        lambda: tensor.to(choose(DTYPES)),
        lambda: tensor.to("meta"),
        lambda: tensor.unsqueeze(dim),
        tensor.flatten,
    ]
    if tensor.numel() and tensor.ndim and not tensor.is_meta and tensor.dtype not in DTYPES[5:7]:
        damages += [
            *[with_odd_value] * 4,
            lambda: tensor.flip(dim),
            lambda: tensor.select(dim, 0),
            lambda: tensor.narrow(dim, 0, choose([0, 1, tensor.size(dim) - 1])),
            lambda: tensor.narrow(dim, 0, 1).expand(tensor.shape),
            lambda: torch.cat([tensor, tensor], dim),
            lambda: torch.stack([tensor, tensor], -1)[..., 1],
            lambda: tensor.transpose(0, -1),
        ]
    return choose(damages)()


def damage(value, choose):
    if choose(range(8)) == 0:
        return choose(ODD_VALUES)
    if isinstance(value, torch.Tensor):
        return damage_tensor(value, choose)
    if isinstance(value, ops.QTensor):  # Its constructor may refuse, as part of the call.
        name = choose(dataclasses.fields(value)).name
        return dataclasses.replace(value, **{name: damage(getattr(value, name), choose)})
    if isinstance(value, ops.Route | ops.Edges):
        leaves, spec = tree_flatten(value)
        position = choose(range(len(leaves)))
        return tree_unflatten(
            [*leaves[:position], damage_tensor(leaves[position], choose), *leaves[position + 1 :]], spec
        )
    if isinstance(value, tuple | list) and value:
        position = choose(range(len(value)))
        return (
            *value[:position],
            *choose([[], [damage(value[position], choose)], [value[position]] * 2]),
            *value[position + 1 :],
        )
    return choose(NUMBERS if isinstance(value, int) or value is None else ODD_VALUES)


def attempt(function, valid, draw):
    """The outcome of one call: "compared", "succeeded" or "refused"."""
    arguments = dict(valid)
    choose = draw.choice
    (condition,) = draw.choices(list(CONDITIONS), list(CONDITIONS.values()))

    def tensors_of(tree):
        return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = iter(tensors)
        (leaves, spec) = tree_flatten(arguments)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        bound = inspect.BoundArguments(inspect.signature(function), tree_unflatten(leaves, spec))
        return function(*bound.args, **bound.kwargs)

    try:
        for name in dict.fromkeys(choose(list(arguments)) for _ in range(choose([0, 1, 1, 1, 1, 2, 2]))):
            arguments[name] = damage(arguments[name], choose)
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                guarded = against_a_guard_page(value.detach(), choose)
                arguments[name] = guarded.requires_grad_(value.dtype == torch.float32)
        result = condition(call, tensors_of(arguments), tensors_of(valid))
        if results := [tensor for tensor in tensors_of(result) if tensor.requires_grad]:
            torch.autograd.backward(results, [torch.ones_like(tensor) for tensor in results])
    except (RuntimeError, IndexError, TypeError):
        return "refused"
    tensors = tensors_of([arguments, result])
    if any(tensor.is_meta for tensor in tensors):
        return "succeeded"
    tolerance = 0.06 if any(tensor.dtype in DTYPES[-2:] for tensor in tensors) else 1e-4
    with torch.no_grad():
        return "compared" if oracle.assert_right(function, arguments, result, tolerance) else "succeeded"


def main(backend, count, seed=0):
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    calls = valid_calls()
    outcomes = collections.Counter()
    by_function = collections.defaultdict(list)
    for function, arguments in calls:
        by_function[function].append(arguments)
    assert not (unseen := {function.__name__ for function in PUBLIC.values() if function not in by_function}), unseen
    functions = sorted(by_function, key=lambda function: function.__name__)
    with ops.use_backend(backend), poisoned_memory(), audit.watch(keep=False):
        for number in range(count):
            draw = random.Random(f"{seed} {number}")
            function = functions[number % len(functions)]
            print(f"call {number}: {function.__name__}", file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                outcomes[attempt(function, draw.choice(by_function[function]), draw)] += 1
            except Exception as error:
                is_unchecked = isinstance(error, oracle.BadBoundsError) and backend == "triton"
                outcomes["succeeded" if is_unchecked else "failed"] += 1
                if not is_unchecked:
                    print(f"call {number} of {function.__name__}:", traceback.format_exc(limit=-3))
    print(dict(outcomes))
    return int(bool(outcomes["failed"]) or not outcomes["compared"] or not outcomes["refused"])


if __name__ == "__main__":
    faulthandler.enable()
    os.environ.setdefault("FANOUT_TUNE", "off")
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
