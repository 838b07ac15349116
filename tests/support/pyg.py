"""Chooses the way that an accelerated PyG layer takes, whatever the size of its graph."""

import contextlib
from unittest import mock

from ops.adapters.pyg import sizes


@contextlib.contextmanager
def sorting_pays(pays):
    """Also a decorator."""
    with mock.patch.object(sizes, "LEAST_WORK", -(2**40) if pays else 2**60):
        yield
