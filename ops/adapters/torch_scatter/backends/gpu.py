"""Without a sort, a GPU would add floats in another order on each run. Its gather is torch's, which is a plain copy."""

from .portable import plan_gather, plan_sum

__all__ = ["plan_gather", "plan_sum"]
