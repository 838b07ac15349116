"""The mixin of every layer: a `propagate` that fuses by the form of the message, whoever wrote that."""

# mypy: disable-error-code="misc"

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, nn

from ..._core import checks
from ..._core.dtypes import FLOATS, INDICES
from ..._torch_private.deferral import shares_storage
from ..._torch_private.dispatcher import in_transform, is_exporting
from ...graphs.edges import Edges
from . import aggregations, deferred, messages, sizes, watched
from .aggregations import TRACED, is_dense, keeps_pygs_path
from .deferred import Pending
from .edge_values import is_readable
from .graphs import Graph
from .memory import plain
from .reports import FUSED, PYG, note

STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")

_HOOKED = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple(f"_{step}_forward_{hooks}" for step in _HOOKED for hooks in ("pre_hooks", "hooks"))
_GATHERING = ("_collect", "_lift", "_index_select")
_ONE_OP = "its message is one `gather_reduce`"
_STEP_BY_STEP = "it is being explained, or has `decomposed_layers`"
_NEEDED = "its aggregation needs the messages"


class Prepared(NamedTuple):
    """A graph that has the layer's self-loops and direction. A user's own `Edges` would have neither.

    A layer's `forward` does nothing with an `edge_index` that is no tensor but hand it on. So where it would add
    self-loops or normalise at each step, a mixin's `forward` gives it this.
    """

    edges: Edges


def pair(x: Any) -> Any:
    return x if isinstance(x, (tuple, list)) else (x, x)


def is_pygs(original: Any, name: str) -> bool:
    """Whether a class has the method of `MessagePassing`, or the one that PyG generates in its place."""
    method = getattr(original, name)
    return method is getattr(nn.MessagePassing, name) or method.__module__.endswith(f"_{name}")


def has_own_propagation(original: Any) -> bool:
    own_gather = any(getattr(original, name) is not getattr(nn.MessagePassing, name) for name in _GATHERING)
    return own_gather or not is_pygs(original, "propagate")


@torch.compiler.assume_constant_result
def _returns_its_rows(message: Any) -> bool:
    """Whether it is `return x_j`, as that of `MessagePassing` is."""
    code = getattr(message, "__code__", None)
    usual = nn.MessagePassing.message.__code__
    return code is not None and (code.co_code, code.co_varnames) == (usual.co_code, usual.co_varnames)


def _is_in_pyg(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("torch_geometric.")


def _runs_users_code(original: Any) -> bool:
    """Between its gather and its reduction."""
    is_known = _is_in_pyg(original.message) or _returns_its_rows(original.message)
    return not (is_known and _is_in_pyg(original.aggregate))


def _refuse_edges(edge_index: Any) -> None:
    if isinstance(edge_index, Edges):
        raise checks.wrong_type("accelerate", "edge_index", edge_index, "a Tensor, which the layer sorts once")


def step_by_step(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """The `propagate` that PyG puts into a layer for an explainer, or for `decomposed_layers`."""
    note(layer, PYG, _STEP_BY_STEP)
    return layer._original._orig_propagate(layer, *args, **kwargs)


class Reporting:
    """For a layer whose own `propagate` may do anything."""

    def propagate(self: Any, *args: Any, **kwargs: Any) -> Any:
        note(self, PYG, "it has its own `propagate`")
        return super().propagate(*args, **kwargs)


class Passing:
    def propagate(self: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        obstacle = sizes.TOO_SMALL if self._is_small(edge_index, kwargs) else self._obstacle(edge_index)
        if obstacle is None and args and self._original.propagate is nn.MessagePassing.propagate and len(args) == 1:
            return self.propagate(edge_index, size=args[0], **kwargs)
        if obstacle is None:
            obstacle = "it passes its values by position" if args else self._obstacle_in(edge_index, kwargs)
        if obstacle is None:
            return self._propagate_by_form(edge_index, kwargs)
        note(self, PYG, obstacle)
        return super().propagate(edge_index, *args, **kwargs)

    def _is_small(self: Any, edge_index: Any, values: dict[str, Any]) -> bool:
        """It is asked first, and reads little, as this is all that a small call pays for."""
        if not isinstance(edge_index, Tensor) or edge_index.ndim != 2:
            return False
        features = 0
        for name in self._user_args:
            if name[-2:] == "_j":
                data = pair(values.get(name[:-2]))[0]
                if isinstance(data, Tensor) and data.ndim:
                    features += data.numel() // max(data.size(self.node_dim), 1)
        return features != 0 and not sizes.pays(edge_index, features)

    def _obstacle(self: Any, edge_index: Any) -> str | None:
        """Why somebody would miss PyG's own steps."""
        _refuse_edges(edge_index)
        if self.explain or self.decomposed_layers != 1:
            return _STEP_BY_STEP
        if any(getattr(self, name) for name in _HOOKS):
            return "it has hooks on its messages"
        if any(name in self.__dict__ for name in (*STEPS, *_GATHERING)):
            return "one of its steps is replaced"
        if "propagate" in self.__dict__ and getattr(self.propagate, "__func__", None) is not type(self).propagate:
            return "one of its steps is replaced"
        if not is_dense(edge_index, INDICES, 2):
            return "its graph is no dense `edge_index` of int32 or int64"
        return TRACED if keeps_pygs_path() else None

    def _obstacle_in(self: Any, edge_index: Any, values: dict[str, Any]) -> str | None:
        pyg_fuses = isinstance(edge_index, EdgeIndex) and self.fuse and self.SUPPORTS_FUSED_EDGE_INDEX
        if pyg_fuses and not _is_in_pyg(self.message_and_aggregate):
            return "it has its own `message_and_aggregate`"
        for name in self._user_args:
            if name[-2:] in ("_i", "_j"):
                sides = pair(values.get(name[:-2]))
                if len(sides) != 2 or not all(side is None or isinstance(side, Tensor) for side in sides):
                    return f"`{name[:-2]}` is no tensor"
                # PyG's generated `propagate` and its plain one then take different sides.
                if self.flow != "source_to_target" and sides[0] is not sides[1]:
                    return "it has two sides, against the flow"
        return None if self._sources(values) else "its message gathers no floats from the sources"

    def _sources(self: Any, values: dict[str, Any]) -> dict[str, Tensor]:
        """The data behind the arguments, such as `x_j`, that only `message` takes."""
        later = self.inspector.get_flat_param_names(["aggregate", "update"])
        names = [name for name in self._user_args if name[-2:] == "_j" and name not in later]
        sources = {name: pair(values.get(name[:-2]))[0] for name in names}
        return {name: data for name, data in sources.items() if is_dense(data, FLOATS)}

    def _sizes(self: Any, edge_index: Any, size: Any, pairs: list[Any]) -> list[Any]:
        """Those of PyG's two sides of the graph, which it checks itself."""
        sides = self._check_input(edge_index, size)
        for values in pairs:
            if isinstance(values, Tensor):
                self._set_size(sides, int(self.flow != "source_to_target"), values)
            else:
                for side in (0, 1):
                    if isinstance(values[side], Tensor):
                        self._set_size(sides, side, values[side])
        return sides

    def _graph(self: Any, edge_index: Any, sides: list[Any]) -> Graph:
        flips = self.flow != "source_to_target"
        sources = sides[int(flips)]
        targets = sides[1 - flips]
        return Graph(edge_index, sources, sources if targets is None else targets, flips)

    def _propagate_by_form(self: Any, edge_index: Any, values: dict[str, Any]) -> Any:
        sources = self._sources(values)
        sides = self._sizes(edge_index, values.get("size"), [values[name[:-2]] for name in sources])
        given = [name for name in self._user_args if (name[:-2] if name[-2:] in ("_i", "_j") else name) in values]
        collected = self._collect([name for name in given if name not in sources], edge_index, sides, values)
        graph = self._graph(edge_index, sides)
        edges = edge_index.size(1)
        can_defer = deferred.are_plain([plain(edge_index), *sources.values()]) and not in_transform()
        is_users = can_defer and _runs_users_code(self._original)
        if is_users:
            sources = {name: deferred.unexposed(data) for name, data in sources.items()}
        arguments = [
            Pending(
                messages.of_sources(data, self.node_dim % data.ndim, edges),
                functools.partial(self._index_select, data, graph.sources()),
            )
            for data in sources.values()
        ]

        def message(*rows: Tensor) -> Any:
            gathered = dict(zip(sources, rows, strict=True))
            return self.message(**self.inspector.collect_param_data("message", {**collected, **gathered}))

        def aggregate(rows: Any) -> Any:
            return self.aggregate(rows, **self.inspector.collect_param_data("aggregate", collected))

        result: Any
        if is_exporting() and _returns_its_rows(self._original.message):  # An export keeps even rows that are unused.
            result = arguments[0]
            reason = None
        elif can_defer:
            result, reason = deferred.read(message, arguments, graph, is_users)
        else:
            result, reason = watched.read(message, arguments)
        is_own_aggregate = self._original.aggregate is not nn.MessagePassing.aggregate
        if not isinstance(result, Pending):
            note(self, PYG, str(reason))
            result = aggregate(result)
        elif self._can_fuse(result.message) and not is_own_aggregate:
            note(self, FUSED, _ONE_OP)
            form = self._with_own_addends(result.message, values) if can_defer else result.message
            result = aggregations.fused(self.aggr_module, form, graph.sorted())
        else:
            note(self, PYG, "its own `aggregate` needs the messages" if is_own_aggregate else _NEEDED)
            if is_own_aggregate and can_defer:
                result, reason = deferred.read(aggregate, [result], graph, is_users)
                if reason is None and not isinstance(result, Pending):
                    note(self, FUSED, _ONE_OP)
            else:
                result = aggregate(result.make())
        result = result.make() if isinstance(result, Pending) else result
        return self.update(result, **self.inspector.collect_param_data("update", collected))

    def _with_own_addends(self: Any, message: messages.Message, values: dict[str, Any]) -> messages.Message:
        """Unless it is linear, the op saves them and PyG does not, which allows `edge_attr += ...` after the layer.

        A copy is as large as the messages, so a leaf, which is a data set's or a parameter, gets none.
        """
        is_linear = message.activation is None and aggregations.name_of(self.aggr_module) in ("sum", "mean")
        if is_linear or not torch.is_grad_enabled():
            return message
        given = [each for each in values.values() if isinstance(each, Tensor) and not each.is_leaf]
        addends = [each.clone() if any(shares_storage(each, it) for it in given) else each for each in message.addends]
        return message._replace(addends=tuple(addends))

    def _can_fuse(self: Any, message: messages.Message) -> bool:
        is_along_edges = self.node_dim in (message.axis, message.axis - len(message.shape))
        return is_along_edges and aggregations.can_fuse(self.aggr_module, messages.can_square(message))


class Known(Passing):
    """The base of the mixins for single classes, which also replace what their `forward` does around `propagate`."""

    def _takes(self: Any, edge_index: Any) -> bool:
        return self._obstacle(edge_index) is None and aggregations.can_fuse(self.aggr_module)

    def _pays(self: Any, edge_index: Any, features: int, spared: int, syncs: bool) -> bool:
        """`syncs` is whether PyG would read the graph's values. At any size that stalls a GPU and breaks a trace."""
        if not isinstance(edge_index, Tensor) or edge_index.ndim != 2:
            _refuse_edges(edge_index)
            return False
        if (syncs and not is_readable(plain(edge_index))) or sizes.pays(edge_index, features, spared):
            return self._takes(edge_index)
        return False

    def _edges(self: Any, edge_index: Any, size: Any, sides: Any, loops: int | None = None) -> Edges:
        # Self-loops may reach past the sizes that an `EdgeIndex` holds.
        checked = self._sizes(edge_index if loops is None else plain(edge_index), size, [pair(sides)])
        return self._graph(edge_index, checked).sorted(loops)

    def _is_matrix(self: Any, x: Any) -> bool:
        return is_dense(x, FLOATS, 2) and self.node_dim in (0, -2)

    def _weighted(self: Any, data: Tensor, weights: Tensor | None, edges: Edges, is_private: bool) -> Tensor:
        """The aggregation of `weights[..., None] * data[source]`."""
        name = aggregations.name_of(self.aggr_module)
        if name in aggregations.OF_THE_OP:
            return messages.gathered(data, edges, name, weights, is_private)
        message = messages.of_sources(data, 0, edges.by_target.order.size(0))
        if weights is not None:
            dtype = torch.promote_types(data.dtype, weights.dtype)
            message = message._replace(weights=(weights.unsqueeze(-1),), dtype=dtype)
        return aggregations.fused(self.aggr_module, message, edges, is_private)
