"""Chooses the way that an accelerated PyG layer takes, whatever the size of its graph."""

from unittest import mock

from ops.adapters.pyg import sizes


def sorting_pays(pays):
    """A context manager, or a decorator."""
    return mock.patch.object(sizes, "LEAST_WORK", -(2**40) if pays else 2**60)
