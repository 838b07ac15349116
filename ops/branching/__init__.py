"""Dispatch to one of several branches."""

__all__: list[str] = []
