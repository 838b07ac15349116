"""A numba pipeline for functions that only kernels call. It is our one use of numba's private methods.

numba optimises every function together with all that it calls, and generates machine code for it, so a function five
calls deep is compiled six times. Here that is left to the kernel at the top, which makes a first call twice as
quick. If numba renames these methods, they are no longer called, and only that time is lost.
"""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        if self._get_module_for_linking() is not self._final_module:  # Callers link a copy, which stays whole.
            for function in self._final_module.functions:
                if not function.is_declaration:
                    function.linkage = binding.Linkage.available_externally
        super()._finalize_specific()


class LinkOnly(Compiler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state.library = _Library(self.state.targetctx.codegen(), "link_only")
