"""Remembers what was made from an index, for as long as the index lives and stays the same, within a budget."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from autotune import gpus

from ..._torch_private import dispatcher
from ..._torch_private.tensors import assert_on_device, pytree, version_of

_Made = TypeVar("_Made")

# All entries together take at most the larger of two budgets. The second holds a large graph with several edge types.
BUDGET_BYTES = 32 << 20
BUDGET_IN_LARGEST_ENTRIES = 4
_MOST_ENTRIES = 256

_EDITED = (
    "accelerate: an index was overwritten without torch counting the edit, as by `.data`, a CUDA graph or another "
    "library; pass `index.clone()`, or call `torch.autograd.graph.increment_version(index)` after the write"
)


class _Entry(NamedTuple):
    made: Any  # It must not refer to the index.
    nbytes: int
    storages: list[weakref.ref[torch.UntypedStorage]]  # A weak reference to the tensor would forbid swapping it.
    copies: list[Tensor]
    versions: tuple[int, ...]


_entries: dict[Hashable, _Entry] = {}  # The least recently used comes first.


def plain(index: Any) -> Tensor:
    """Without PyG's `EdgeIndex` or `Index` around it."""
    return index.as_tensor() if type(index) is not Tensor and hasattr(index, "as_tensor") else index


def remembered(given: Sequence[Tensor], key: Hashable, make: Callable[[], _Made]) -> _Made:
    """`make()`, or its result from an earlier call with this `key` and the same views of the same memory.

    On the host each index is compared with a copy. A GPU would have to sync for that. So there torch's count of edits
    decides, and the device asserts the comparison. An inference tensor has no such count, and is not remembered there.
    A subclass around an index counts the edits that go through it.
    """
    indices = [plain(index) for index in given]
    counters = [] if gpus.on_host(indices[0]) else [*indices, *given]
    if not all(map(_can_remember, indices)) or any(counter.is_inference() for counter in counters):
        return make()
    key = tuple(_full_key(index, key) for index in indices)
    versions = tuple(map(version_of, counters))
    entry = _entries.pop(key, None)
    if entry is None or entry.versions != versions or not all(map(_is_same, indices, entry.copies)):
        del entry  # Its memory is free before the new one's is taken.
        return _add(key, indices, make, versions, is_copied=True)
    _entries[key] = entry
    return entry.made


def derived(own: Tensor, key: Hashable, make: Callable[[], _Made]) -> _Made:
    """As `remembered`, for a tensor that the library has made and that nobody edits."""
    if not _can_remember(own):
        return make()
    key = _full_key(own, key)
    entry = _entries.pop(key, None)
    if entry is None:
        return _add(key, [own], make, (), is_copied=False)
    _entries[key] = entry
    return entry.made


def _can_remember(index: Tensor) -> bool:
    """Whether what is made now are plain tensors with values, and no trace or CUDA graph needs to see how."""
    if torch.compiler.is_compiling() or dispatcher.is_jit_tracing():
        return False
    return dispatcher.has_plain_keys((index,)) and not gpus.is_capturing(index)


def _full_key(index: Tensor, key: Hashable) -> Hashable:
    """Another stream would not wait for the sort."""
    gpu = gpus.gpu_of(index.device)
    view = (id(index.untyped_storage()), index.storage_offset(), index.shape, index.stride(), index.dtype)
    return key, view, gpu and gpu.stream()


def _is_same(index: Tensor, copy: Tensor) -> bool:
    if gpus.on_host(index):
        return torch.equal(index, copy)
    assert_on_device((index == copy).all(), _EDITED)
    return True


def _add(
    key: Hashable, indices: list[Tensor], make: Callable[[], _Made], versions: tuple[int, ...], is_copied: bool
) -> _Made:
    with torch.inference_mode(False):  # So that training and evaluation share an entry.
        made = make()
        copies = [index.clone() for index in indices] if is_copied else []
    nbytes = sum(leaf.nbytes for leaf in pytree.tree_leaves([made, copies]) if leaf is not None)
    forget = _entries.pop  # The module's names may be gone when the last storages are.
    storages = [weakref.ref(index.untyped_storage(), lambda _: forget(key, None)) for index in indices]
    _entries[key] = _Entry(made, nbytes, storages, copies, versions)
    _keep_to_budget()
    return made


def _keep_to_budget() -> None:
    entries = _entries.copy()  # Other threads, and storages that die, change the original at any time.
    sizes = [entry.nbytes for entry in entries.values()]
    for key in entries:
        if len(sizes) <= _MOST_ENTRIES and sum(sizes) <= max(BUDGET_BYTES, BUDGET_IN_LARGEST_ENTRIES * max(sizes)):
            break
        _entries.pop(key, None)
        del sizes[0]
