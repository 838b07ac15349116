"""Gives a module a subclass of its own class, with a mixin of `layers.py` in front. Its state is not touched."""

import functools
import types
from typing import Any

from torch_geometric import nn

from . import layers

# For each layer its mixin, and the one for a subclass that has its own `forward`.
_MIXINS = {
    nn.GCNConv: (layers.Normalising, layers.Neighbours),
    nn.LGConv: (layers.Normalising, layers.Neighbours),
    nn.SAGEConv: (layers.Sage, layers.Neighbours),
    nn.GraphConv: (layers.Graph, layers.Neighbours),
    nn.GINConv: (layers.Neighbours,) * 2,
    nn.GATConv: (layers.Gat, layers.Attention),
    nn.TransformerConv: (layers.Transformer,) * 2,
}


class _Adopted:
    """A subclass that is made here cannot be found by its name, so copies and files hold the original class."""

    _original: Any

    def __reduce_ex__(self: Any, _: Any) -> tuple[Any, ...]:
        return blank, (self._original,), self.__getstate__()

    def _set_jittable_templates(self: Any, *args: Any, **kwargs: Any) -> None:
        """PyG writes a generated `propagate` into the class of each layer that it makes or loads."""
        own, self.__class__ = type(self), self._original
        self._set_jittable_templates(*args, **kwargs)
        self.__class__ = own


def _passes_messages_as(kind: Any, layer: Any) -> bool:
    def is_pygs(name: str) -> bool:
        method = getattr(kind, name)
        return method is getattr(nn.MessagePassing, name) or method.__module__.endswith(f"_{name}")

    same_steps = all(getattr(kind, name) is getattr(layer, name) for name in layers.STEPS)
    return same_steps and is_pygs("propagate") and is_pygs("edge_updater")


def _mixin(kind: Any) -> type | None:
    if issubclass(kind, nn.Aggregation):
        return layers.Aggregation if kind.reduce is nn.Aggregation.reduce else None
    for layer, mixins in _MIXINS.items():
        if issubclass(kind, layer) and _passes_messages_as(kind, layer):
            return mixins[kind.forward is not layer.forward]
    return None


@functools.cache
def _subclass(kind: type) -> type:
    if issubclass(kind, _Adopted) or (mixin := _mixin(kind)) is None:
        return kind
    members = {"_original": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return types.new_class(kind.__name__, (_Adopted, mixin, kind), exec_body=lambda body: body.update(members))


def blank(kind: type) -> Any:
    """Saved models hold this name."""
    return object.__new__(_subclass(kind))


def adopt(module: Any) -> None:
    kind: Any = type(module)
    if (subclass := _subclass(kind)) is kind:
        return
    if getattr(vars(module).get("propagate"), "__func__", ()) is getattr(kind, "_jinja_propagate", None):
        del module.propagate  # An explainer has left the class's own method here.
    module.__class__ = subclass
