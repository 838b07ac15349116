"""Fast, exact kernels for PyTorch's irregular ops: segment reductions, quantized tensors and branching.

The names in `__all__` are the public interface. Every other module below is private.
"""

from . import _migrations, compat  # noqa: F401
from ._core.backends import use_backend
from .adapters.aten import replace_aten
from .attention import cache_attention as _cache_attention  # noqa: F401  # Exported models hold these two ops.
from .attention import cache_write as _cache_write  # noqa: F401
from .attention.attention import quantized_attention
from .branching.switch import switch
from .experts.switch_linear import switch_linear
from .experts.switch_rows import switch_rows
from .graphs import gat  # noqa: F401  # Exported PyG models hold its op.
from .graphs.edges import Edges
from .graphs.gather import edge_dot, gather_reduce
from .graphs.score import edge_score
from .quantized import pytree_node  # noqa: F401
from .quantized.buffer import QBuffer
from .quantized.cat import quantized_cat
from .quantized.dequantize import dequantize, dequantize_repeat, dequantize_repeat_interleave
from .quantized.empty import empty_quantized
from .quantized.qtensor import QTensor
from .quantized.quantize import quantize, quantize_into
from .quantized.repeat import quantized_index_select, quantized_repeat, quantized_repeat_interleave
from .quantized.unfold import quantized_unfold
from .routing.route import Route, route
from .segments.reduce import segment_expand, segment_reduce, segment_reduce_backward
from .segments.softmax import segment_log_softmax, segment_logsumexp, segment_softmax

__version__ = "0.2.0"

__all__ = [
    "Edges",
    "QBuffer",
    "QTensor",
    "Route",
    "compat",
    "dequantize",
    "dequantize_repeat",
    "dequantize_repeat_interleave",
    "edge_dot",
    "edge_score",
    "empty_quantized",
    "gather_reduce",
    "quantize",
    "quantize_into",
    "quantized_attention",
    "quantized_cat",
    "quantized_index_select",
    "quantized_repeat",
    "quantized_repeat_interleave",
    "quantized_unfold",
    "replace_aten",
    "route",
    "segment_expand",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_reduce",
    "segment_reduce_backward",
    "segment_softmax",
    "switch",
    "switch_linear",
    "switch_rows",
    "use_backend",
]
