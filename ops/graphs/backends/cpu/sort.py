"""The pass over a graph's ids that comes before its two sorts."""

from typing import Any

from ...._cpu.jit import inline, kernel
from ...._cpu.pointer import on_stack
from ...._cpu.threads import Team, parallel


@parallel
@inline
def _write_keys(first: int, last: int, ends: Any, limits: Any, keys: Any, error_flag: Any) -> None:
    source, target, source_stride, target_stride, given = ends
    num_sources, num_targets, lowest, replaced = limits
    for edge in range(first, last):
        tail = int(source[edge * source_stride]) if edge < given else edge - given
        head = int(target[edge * target_stride]) if edge < given else edge - given
        is_replaced = edge < replaced and tail == head
        is_inside = tail < max(num_sources, num_targets) if is_replaced else tail < num_sources and head < num_targets
        if not is_inside or min(tail, head) < lowest:
            error_flag[0] = 1
        padding = -1 if is_replaced else (tail | head) >> 63
        keys[0][edge] = tail | padding
        keys[1][edge] = head | padding


@kernel
def write_keys(team: Team, edges: int, ends: Any, limits: Any, keys: Any) -> bool:
    """Each thread reads a run of edges, and writes their ids as sort keys. `False` means that one is out of range.

    After the given edges come self-loops. Padding gets −1 at both ends, and so does a self-loop among the first
    `replaced` edges.
    """
    error_flag = on_stack(1, edges)
    error_flag[0] = 0
    _write_keys(team, edges, (ends, limits, keys, error_flag))
    return error_flag[0] == 0
