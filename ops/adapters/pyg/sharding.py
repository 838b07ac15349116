"""How the adapter's op runs on DTensors."""

from ..._core.sharded_call import Rule

GATHERED = Rule()  # A sort needs the whole index.
