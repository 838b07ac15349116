import importlib

import pytest
import torch

needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def needs(name):
    """The module, or a skip with the reason. A library may fail in any way on a torch that is newer than it."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        pytest.skip(f"{name} does not import: {error!r}", allow_module_level=True)
