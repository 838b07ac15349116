"""`switch`: one branch for all rows of a call. It has no kernel."""
