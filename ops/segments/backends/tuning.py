"""How the launchers of the passes are found in the tuning cache."""

from autotune import Bucket, is_worth_tuning, size_bucket

from ..layout import Layout
from ..passes import Broadcast, Reduction

KERNEL_NAMES = ("segment_reduce", "segment_broadcast", "segment_reduce_and_broadcast")


def kernel_name(reduction: Reduction | None, broadcast: Broadcast | None) -> str:
    return KERNEL_NAMES[bool(reduction) + 2 * bool(broadcast) - 1]


def bucket(layout: Layout, reduction: Reduction | None, broadcast: Broadcast | None) -> Bucket:
    """What the choice of a config depends on. Lengths enter only through their mean, in steps of four."""
    rows = size_bucket(layout.batches) * layout.rows
    features = layout.features
    length = layout.rows // layout.segments
    exact = {
        "formula": "+".join(each.name for each in (reduction, broadcast) if each),
        "dtype": layout.dtype,
        "features": features if features < 16 else size_bucket(features),
    }
    if layout.table_rows is not None:
        exact["heads"] = min(layout.heads, 2) + layout.has_feature_heads
    if reduction and reduction.message and reduction.message.addend:
        exact["addend"] = True
    if reduction and reduction.message and reduction.message.relu:
        exact["relu"] = True
    sizes = {"rows": rows, "mean_length": length << (1 - length.bit_length() % 2)}
    return Bucket(layout.device, exact, sizes, is_worth_tuning(rows * features * layout.dtype.itemsize))
