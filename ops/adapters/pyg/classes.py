"""Gives a module a subclass of its own class, with a mixin in front. Its state is not touched."""

import functools
import types
from typing import Any

from torch.nn.utils import parametrize
from torch_geometric import nn
from torch_geometric.nn.aggr.fused import FusedAggregation

from ..._torch_private.script import scripted_as
from . import aggregations, attention, layers, passing, relations, reports

_NORMALISING = (nn.GCNConv, nn.LGConv, nn.APPNP, nn.TAGConv, nn.SGConv, nn.SSGConv, nn.MixHopConv)

# For the layers that have more to spare than their messages: the mixin, and that for a subclass with its own `forward`.
_MIXINS = {
    **dict.fromkeys(_NORMALISING, (layers.Normalising, passing.Passing)),
    nn.SAGEConv: (layers.Sage, passing.Passing),
    nn.GraphConv: (layers.Graph, passing.Passing),
    nn.RGCNConv: (relations.Relational, passing.Passing),
    nn.FastRGCNConv: (relations.Relational, passing.Passing),
    nn.GATConv: (attention.Gat, attention.GatScores),
    nn.GATv2Conv: (attention.GatV2, attention.GatV2Scores),
    nn.TransformerConv: (attention.Transformer, attention.Transformer),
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
    same_steps = all(getattr(original, name) is getattr(layer, name) for name in passing.STEPS)
    return issubclass(original, layer) and same_steps and passing.is_pygs(original, "edge_updater")


def _mixin(original: Any) -> type | None:
    if original is FusedAggregation:
        return aggregations.Listed
    if issubclass(original, nn.Aggregation):
        return aggregations.Routed if original.reduce is nn.Aggregation.reduce else None
    if not issubclass(original, nn.MessagePassing):
        return None
    if passing.has_own_propagation(original):
        return passing.Reporting
    for layer, mixins in _MIXINS.items():
        if _passes_messages_as(original, layer):
            return mixins[original.forward is not layer.forward]
    return passing.Passing


def _keep_scriptable(subclass: Any) -> None:
    """Has `torch.jit.script` compile the original's methods in place of the mixin's."""
    _, mixin, original = subclass.__bases__
    for name in ("forward", "propagate", "edge_updater", "reduce"):
        method = getattr(original, name, None)
        if hasattr(mixin, name) and getattr(vars(subclass).get(name), "__wrapped__", None) is not method:
            setattr(subclass, name, scripted_as(method, getattr(mixin, name)))
    if hasattr(mixin, "propagate"):
        subclass._jinja_propagate = subclass.propagate  # What PyG goes back to when an explainer has finished.
        if "_orig_propagate" not in vars(subclass) and hasattr(original, "_orig_propagate"):
            subclass._orig_propagate = scripted_as(original._orig_propagate, passing.step_by_step)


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


def _set_class(module: Any, cls: Any) -> None:
    former: Any = parametrize.type_before_parametrizations(module)
    if cls is former:
        return
    own = getattr(vars(module).get("propagate"), "__func__", ())  # PyG puts one of the class's two methods here.
    if own is getattr(former, "_jinja_propagate", None):
        del module.propagate
    elif own is getattr(former, "_orig_propagate", None):
        module.propagate = types.MethodType(cls._orig_propagate, module)
    if parametrize.is_parametrized(module):  # torch's class stays in front, as it takes that off again itself.
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def adopt(module: Any) -> None:
    _set_class(module, _subclass(parametrize.type_before_parametrizations(module)))


def disown(module: Any) -> None:
    if issubclass(type(module), _Adopted):
        _set_class(module, module._original)
        reports.forget(module)


def rows(model: Any) -> list[reports.Row]:
    """One for each layer, and for each aggregation that is no part of a layer or of another aggregation."""
    found = []
    parts: set[Any] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.MessagePassing | nn.Aggregation) and module not in parts:
            owner = module.aggr_module if isinstance(module, nn.MessagePassing) else module
            inner = [] if owner is None else [each for each in owner.modules() if isinstance(each, nn.Aggregation)]
            parts.update(inner)
            found.append(reports.row(name, module, inner, isinstance(module, _Adopted)))
    return found
