"""The Triton back end."""

from autotune import Bucket

from ..._core.backends import tuned_by
from ..._core.gpu import routing as kernels
from . import Sort, portable

_CANDIDATES = (
    kernels.route.Config(block=128, one_launch_work=1 << 20, num_warps=8),
    kernels.route.Config(block=128, one_launch_work=0, num_warps=4),
    kernels.route.Config(block=64, one_launch_work=0, num_warps=4),
    kernels.route.Config(block=128, one_launch_work=1 << 22, num_warps=8),
)
_sort = tuned_by("triton", kernels)("route", kernels.route.prepare, _CANDIDATES)


def bind(bucket: Bucket) -> Sort:
    """With more branches than a program has counters for, torch's radix sort serves, also without a sync."""
    most_keys = bucket.exact["branches"]
    return _sort.bind(bucket, most_keys) if most_keys <= kernels.route.MOST_BRANCHES + 1 else kernels.radix.route


bind_range_check = portable.bind_range_check
are_copies = portable.are_copies
