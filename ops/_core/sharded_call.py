"""Runs an op on DTensors: chooses how to split the call, moves what is placed otherwise, and runs it on the shards.

DTensor's `register_sharding` cannot serve: it takes no plain bounds beside a DTensor, and gives every rank the same
arguments, while a rank needs its own offsets and `initial` must count once.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate, Shard

from .._torch_private import dispatcher, dtensor, symbolic

WHOLE = Replicate()

_OF_EDGES = ("sources", "targets", "back_offsets", "back_order")
_OF_SEGMENTS = ("bounds", "lengths", "offsets", "indices", "trusted_offsets", "order", "inverse")
_MAY_BE_PLAIN = frozenset({"index", "indptr", "repeats", *_OF_SEGMENTS, *_OF_EDGES})


class Split(NamedTuple):
    """One way to split a call among the ranks along one dimension of the mesh.

    Attributes:
        name: What is split. A rule asks by it whether it has to adjust the arguments.
        inputs: The placement that each tensor argument needs, by name. The others are replicated.
        outputs: The placement of each result.
        grains: Pairs `(size, unit)`: sharding `size` elements must give the shards that sharding their units does.
    """

    name: str
    inputs: Mapping[str, Placement]
    outputs: Sequence[Placement]
    grains: Sequence[tuple[int, int]] = ()


class Rule(NamedTuple):
    """How an op runs on DTensors. With the defaults, every rank gathers all arguments and makes the whole call.

    Attributes:
        splits: The ways to split a call.
        run: Gives this rank's results.
        heavy: The arguments to leave in place above all, in this order.
        decompose: Comes first, and may give the results of the whole call from other calls on the DTensors.
    """

    splits: Callable[["Call"], Iterable[Split]] = lambda call: ()
    run: Callable[["Call"], Any] = lambda call: call.run()
    heavy: Sequence[str] = ()
    decompose: Callable[["Call"], Any] = lambda call: None


_UNSPLIT = Split("nothing", {}, ())


class Call:
    """A call of an op on DTensors. `call[name]` is an argument as it was given."""

    def __init__(self, op: Any, declare: Callable[..., Any], args: Sequence[Any]) -> None:
        self.op = op
        self._declare = declare
        values = (*args, *dispatcher.argument_defaults(op)[len(args) :])
        self.args = dict(zip(dispatcher.argument_names(op), values, strict=True))
        self.chosen: list[Split] = []  # One for each dimension of the mesh.
        self._tensors = [
            (name, value) for name, arg in self.args.items() for value in _listed(arg) if isinstance(value, Tensor)
        ]
        self.mesh = self._common_mesh()

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    def declared(self) -> Any:
        """What the op's declaration makes of the whole call."""
        return self._declare(*self.args.values())

    def _common_mesh(self) -> DeviceMesh:
        op = self.op.__name__.partition(".")[0]
        first, mesh = next((name, value.device_mesh) for name, value in self._tensors if isinstance(value, DTensor))
        for name, value in self._tensors:
            if isinstance(value, DTensor):
                if value.device_mesh != mesh:
                    raise RuntimeError(f"{op}: {name} must be on the mesh of {first}, {mesh}, got {value.device_mesh}")
            elif name not in _MAY_BE_PLAIN and (value.requires_grad or value.numel() != 1):
                raise RuntimeError(
                    f"{op}: {name} must be a DTensor, as {first} is, got a plain tensor; "
                    "say how it is placed with `distribute_tensor` or `DTensor.from_local`"
                )
        return mesh

    def choose(self, splits: Sequence[Split], heavy: Sequence[str]) -> None:
        """For each dimension of the mesh, takes a split that some argument has already, and that moves the least.

        Sizes have no say, so that ranks which compiled at different sizes still agree on their collectives.
        """
        sharded = [(name, value) for name, value in self._tensors if isinstance(value, DTensor)]
        sharded.sort(key=lambda item: heavy.index(item[0]) if item[0] in heavy else len(heavy))
        for mesh_dim in range(self.mesh.ndim):
            placed = [(name, value.placements[mesh_dim]) for name, value in sharded]
            placed = [(name, placement) for name, placement in placed if placement != WHOLE]
            fitting = [
                split
                for split in splits
                if any(split.inputs.get(name) == placement for name, placement in placed)
                and self._may_follow(split, mesh_dim)
            ]
            moves = [[split.inputs.get(name) != placement for name, placement in placed] for split in fitting]
            self.chosen.append(fitting[moves.index(min(moves))] if fitting else _UNSPLIT)

    def _may_follow(self, split: Split, mesh_dim: int) -> bool:
        """Whether `split` keeps its grains, also where earlier dimensions of the mesh have cut the same dimension."""
        cuts = [(name, placement) for name, placement in split.inputs.items() if isinstance(placement, Shard)]
        earlier = [dim for dim, other in enumerate(self.chosen) if any(cut in other.inputs.items() for cut in cuts)]
        if any(self.chosen[dim].name != split.name for dim in earlier):
            return False
        ranks = math.prod(self.mesh.size(dim) for dim in (*earlier, mesh_dim))
        return all(
            unit == 1
            or size <= 1
            or size % (unit * ranks) == 0
            or (not earlier and _ceil_div(size, ranks) == unit * _ceil_div(_ceil_div(size, unit), ranks))
            for size, unit in split.grains
        )

    def mesh_dims(self, *names: str) -> list[int]:
        """The dimensions of the mesh that took one of these splits."""
        return [dim for dim, split in enumerate(self.chosen) if split.name in names]

    def is_first(self, *names: str) -> bool:
        """Whether this rank is the one that adds what must count once among the ranks of these splits."""
        return all(self.mesh.get_local_rank(dim) == 0 for dim in self.mesh_dims(*names))

    def placements(self, name: str) -> list[Placement]:
        return [split.inputs.get(name, WHOLE) for split in self.chosen]

    def span(self, name: str, dim: int) -> tuple[int, int]:
        """Where this rank's part of an argument starts along `dim`, and its length."""
        return self._span(_listed(self[name])[0].size(dim), dim, self.placements(name))

    def _span(self, size: Any, dim: int, placements: Sequence[Placement]) -> tuple[int, int]:
        """Each dimension of the mesh cuts what the earlier ones left, as `torch.chunk` does."""
        first = 0
        for mesh_dim, placement in enumerate(placements):
            if placement == Shard(dim):
                chunk = _ceil_div(size, self.mesh.size(mesh_dim))
                rank = self.mesh.get_local_rank(mesh_dim)
                start, end = (torch.sym_min(chunk * number, size) for number in (rank, rank + 1))
                first = first + start
                size = end - start
        return first, size

    def local(self, name: str) -> Any:
        """This rank's part of an argument. Each call may communicate."""
        arg = self[name]
        placements = self.placements(name)
        if isinstance(arg, (list, tuple)):
            return [self._part(value, placements) for value in arg]
        return self._part(arg, placements)

    def _part(self, value: Any, placements: Sequence[Placement]) -> Any:
        if isinstance(value, DTensor):
            return dtensor.shard_of(value, placements)
        if isinstance(value, Tensor):
            for dim in sorted({placement.dim for placement in placements if isinstance(placement, Shard)}):
                value = value.narrow(dim, *self._span(value.size(dim), dim, placements))
        return value

    def run(self, **replaced: Any) -> Any:
        """The op on this rank's parts of the arguments, or on what replaces them."""
        return self.op(*(replaced[name] if name in replaced else self.local(name) for name in self.args))

    def stack(self, tensor: Tensor, mesh_dim: int) -> Tensor:
        """The tensors of one shape that the ranks along `mesh_dim` hold, stacked."""
        placements = [Shard(0) if dim == mesh_dim else WHOLE for dim in range(self.mesh.ndim)]
        whole = torch.empty((self.mesh.size(mesh_dim), *tensor.shape), dtype=tensor.dtype, device="meta")
        return dtensor.shard_of(dtensor.wrap(tensor[None], whole, self.mesh, placements), [WHOLE] * self.mesh.ndim)


def dispatch(
    declare: Callable[..., Any], fake: Callable[..., Any], rule: Rule, cls: type, op: Any, types: Any, args: Any, _: Any
) -> Any:
    """The `__torch_dispatch__` of our ops for DTensors."""
    dtensor.keep_compiled_code_to_this_rank()
    call = Call(op, declare, args)
    decomposed = symbolic.with_hidden_sizes(lambda: rule.decompose(call), args)
    if decomposed is not None:
        return decomposed
    call.choose(list(rule.splits(call)), rule.heavy)
    is_member = call.mesh.get_coordinate() is not None
    if is_member and all(split is _UNSPLIT for split in call.chosen):
        results = rule.run(call)
        wholes = results
    else:
        # The fake checks the whole call, so that all ranks refuse a bad one, and gives the shapes of the whole results.
        wholes = fake(*map(_on_meta, call.args.values()))
        results = rule.run(call) if is_member else wholes is None or _nothing(wholes, call.mesh)
    if wholes is None:  # It writes to its arguments.
        return None

    def wrap(position: int, shard: Tensor, whole: Tensor | None) -> DTensor | None:
        placements = [split.outputs[position] if split.outputs else WHOLE for split in call.chosen]
        return None if whole is None else dtensor.wrap(shard, whole, call.mesh, placements)

    wrapped = list(map(wrap, itertools.count(), _listed(results), _listed(wholes)))
    return wrapped[0] if isinstance(wholes, Tensor) else type(wholes)(wrapped)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else (value,)


def _on_meta(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_on_meta(value) for value in arg]
    return torch.empty(arg.shape, dtype=arg.dtype, device="meta") if isinstance(arg, Tensor) else arg


def _nothing(wholes: Any, mesh: DeviceMesh) -> list[Tensor | None]:
    """What a rank outside the mesh holds of the results."""
    return [whole if whole is None else whole.new_empty(0, device=mesh.device_type) for whole in _listed(wholes)]


def _ceil_div(size: int, unit: int) -> int:
    return (size + unit - 1) // unit
