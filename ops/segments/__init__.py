"""Reductions over consecutive runs of rows."""

__all__: list[str] = []
