"""torch_scatter's conventions on our ops: what `ops.compat` does."""
