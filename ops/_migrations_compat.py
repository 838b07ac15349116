"""What releases stored of `switch`, `route` and `ops.compat`."""

import sys
from types import ModuleType
from typing import Any


class _Moved(ModuleType):
    """A module that pickles name. Its public names are those of `ops`."""

    def __getattr__(self, name: str) -> Any:
        if name not in sys.modules["ops"].__all__:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(sys.modules["ops"], name)


for _name in (
    "ops.segments.api",
    "ops.routing.api",
    "ops.experts.api",
    "ops.quantized.api",
    "ops.branching.api",
):
    sys.modules[_name] = _Moved(_name)
