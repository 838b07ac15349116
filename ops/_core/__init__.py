"""What every family is built with: ops, plans, checks, back ends and sharding."""
