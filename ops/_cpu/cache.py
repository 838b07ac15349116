"""Decides whether stored machine code is that of a kernel.

While no file of the package has changed, it is. After an edit the kernel is traced again, which is quick, and is
compiled only if LLVM's text for it differs. So an edit discards just the kernels whose code it changes.
"""

from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite

from autotune import code_store
from autotune.code_store import Code, digest

from .compiler import entry, machine, target

_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
_PACKAGE = digest(b"".join(map(Path.read_bytes, _FILES)))  # A constant may come from any file.
_BACK_END = code_store.source_digest(machine.__name__)  # How text becomes code.


def object_code(function: FunctionType, signature: tuple[Any, ...]) -> bytes:
    facts = (function.__module__, function.__qualname__, signature, target.current, llvmlite.__version__)
    name = code_store.file_name(function.__name__, repr(facts))
    stored = code_store.find(name)
    is_digested = Path(function.__code__.co_filename) in _FILES  # Not so a test's kernel, or one in a zip file.
    if stored and is_digested and stored.package == _PACKAGE and stored.is_current():
        return stored.content
    text, modules = entry.module_text(function, signature)
    text_digest = digest((_BACK_END + text).encode())
    is_hit = stored is not None and stored.text == text_digest
    content = stored.content if stored and is_hit else machine.object_code(text)
    sources = {module: code_store.source_digest(module) for module in sorted({*modules, machine.__name__})}
    code_store.keep(Code(name, _PACKAGE, text_digest, sources, content), is_hit)
    return content
