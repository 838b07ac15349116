"""How `route` runs on DTensors."""

from .._core.sharded_call import Rule

GATHERED = Rule()  # A position depends on all of the index.
