"""Gives a module a subclass of its own class, with a mixin of `layers.py` in front. Its state is not touched."""

import functools
import types
from typing import Any

from torch.nn.utils import parametrize
from torch_geometric import nn

from ..._torch_private.script import scripted_as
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
    """A subclass that is made here cannot be found by its name, so copies and files hold the `_original` class.

    TorchScript takes the attributes' types from the first base that annotates any, so neither this nor a mixin may.
    """

    def __reduce_ex__(self: Any, _: Any) -> tuple[Any, ...]:
        return blank, (self._original,), self.__getstate__()

    def _set_jittable_templates(self: Any, *args: Any, **kwargs: Any) -> None:
        """PyG writes a generated `propagate` into the class of each layer that it makes or loads."""
        own = type(self)
        self.__class__ = self._original
        self._set_jittable_templates(*args, **kwargs)
        self.__class__ = own
        _keep_scriptable(_subclass(self._original))


def _passes_messages_as(original: Any, layer: Any) -> bool:
    def is_pygs(name: str) -> bool:
        method = getattr(original, name)
        return method is getattr(nn.MessagePassing, name) or method.__module__.endswith(f"_{name}")

    same_steps = all(getattr(original, name) is getattr(layer, name) for name in layers.STEPS)
    return same_steps and is_pygs("propagate") and is_pygs("edge_updater")


def _mixin(original: Any) -> type | None:
    if issubclass(original, nn.Aggregation):
        return layers.Aggregation if original.reduce is nn.Aggregation.reduce else None
    for layer, mixins in _MIXINS.items():
        if issubclass(original, layer) and _passes_messages_as(original, layer):
            return mixins[original.forward is not layer.forward]
    return None


def _keep_scriptable(subclass: Any) -> None:
    """Has `torch.jit.script` compile the original's methods in place of the mixin's."""
    _, mixin, original = subclass.__bases__
    for name in ("forward", "propagate", "edge_updater", "reduce"):
        method = getattr(original, name, None)
        if hasattr(mixin, name) and getattr(vars(subclass).get(name), "__wrapped__", None) is not method:
            setattr(subclass, name, scripted_as(method, getattr(mixin, name)))
    if hasattr(mixin, "propagate"):
        subclass._jinja_propagate = subclass.propagate  # What PyG goes back to when an explainer has finished.


@functools.cache
def _subclass(original: type) -> type:
    mixin = None if issubclass(original, _Adopted) else _mixin(original)
    if mixin is None:
        return original
    members = {"_original": original, "__module__": original.__module__, "__doc__": original.__doc__}
    if hasattr(original, "__firstlineno__"):  # By which Python 3.13 finds the source of a class.
        members["__firstlineno__"] = original.__firstlineno__
    subclass = types.new_class(
        original.__name__, (_Adopted, mixin, original), exec_body=lambda body: body.update(members)
    )
    _keep_scriptable(subclass)
    return subclass


def blank(original: type) -> Any:
    """Saved models hold this name."""
    return object.__new__(_subclass(original))


def adopt(module: Any) -> None:
    original: Any = parametrize.type_before_parametrizations(module)
    subclass = _subclass(original)
    if subclass is original:
        return
    if getattr(vars(module).get("propagate"), "__func__", ()) is getattr(original, "_jinja_propagate", None):
        del module.propagate  # An explainer has left the class's own method here.
    if parametrize.is_parametrized(module):  # torch's class stays in front, as it takes that off again itself.
        subclass = type(type(module).__name__, (subclass,), dict(vars(type(module))))
    module.__class__ = subclass
