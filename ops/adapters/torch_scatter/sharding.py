"""On DTensors the ops behind `ops.compat` are their composites, and so have the rules of the segment ops."""

from ..._core.sharded_call import Rule
from . import any_order, in_order

ANY_ORDER = Rule(decompose=lambda call: any_order.compose(call.declared()))
IN_ORDER = Rule(decompose=lambda call: in_order.compose(call.declared()))
