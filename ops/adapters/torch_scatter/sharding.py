"""On DTensors the ops behind `ops.compat` are their composites, and so have the rules of the segment ops."""

from ..._core.sharded_call import Rule
from . import in_order, index, sums

ANY_ORDER = Rule(decompose=lambda call: index.compose(call.declared()))
SUM = Rule(decompose=lambda call: sums.composed(call.declared()))
IN_ORDER = Rule(decompose=lambda call: in_order.compose(call.declared()))
GATHERED = Rule()  # Only a DTensor gradient of a plain call reaches it.
