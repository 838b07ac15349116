"""The settings that a user starts with."""

import contextlib
import os
import tempfile
from unittest import mock


@contextlib.contextmanager
def default_settings():
    """No `FANOUT_*` variable but that of a new, empty cache."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("FANOUT_")}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, others, clear=True):
        os.environ["FANOUT_CACHE_DIR"] = folder
        yield
