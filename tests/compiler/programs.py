"""Makes kernels of source text. Python runs the same functions, on lists, as their reference."""

import importlib.util
import textwrap

from ops._cpu.jit import kernel

HEADER = "import numpy as np; from ops._cpu import jit, pointer, simd\n"


def module_of(folder, text):
    """The first line of `text` is the second of its file."""
    path = folder / f"program_{len(list(folder.glob('*.py')))}.py"
    path.write_text(HEADER + textwrap.dedent(text).lstrip("\n"))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compiled_and_plain(folder, text):
    """Of the function `run`, which may call others that are marked `@inline` or `@outline`."""
    text = textwrap.dedent(text)
    compiled = module_of(folder, f"inline, outline = jit.inline, jit.outline\n{text}")
    plain = module_of(folder, f"inline = outline = lambda function: function\n{text}")
    return kernel(compiled.run), plain.run
