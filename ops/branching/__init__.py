"""`switch`: one branch for a whole call. It has no kernel."""
