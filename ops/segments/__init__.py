"""Reductions over consecutive runs of rows."""

from .api import (
    segment_expand,
    segment_log_softmax,
    segment_logsumexp,
    segment_reduce,
    segment_reduce_backward,
    segment_softmax,
)
from .aten import replace_aten

__all__ = [
    "replace_aten",
    "segment_expand",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_reduce",
    "segment_reduce_backward",
    "segment_softmax",
]
