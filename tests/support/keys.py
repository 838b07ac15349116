"""The tuned kernels, and which of them a call reaches."""

import importlib

from autotune.kernel import chosen_by, kernels


def kernel(name):
    importlib.import_module("ops._kernels")
    return kernels()[name]


def keys_of(function, *args):
    """The keys that a call reaches."""
    keys = []

    def note(kernel, key, launch, args):
        keys.append(key.file_name)
        return kernel.default(key.bucket)

    with chosen_by(note):
        function(*args)
    return set(keys)
