"""How `route` runs on DTensors."""

from .._core.sharded_call import Rule

GATHERED = Rule()  # A position depends on the whole index.
