"""The layer of a `QuantizedCache` that grows, and what is done to all layers at once."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..._core import checks
from ..._core.dtypes import FLOATS
from ...attention.backends import MAX_DECODE_QUERIES
from ...attention.backends.cache import BLOCK, coded
from ...attention.backends.portable_cache import read
from ...attention.cache_buffers import cache_layout
from ...attention.cache_write import cache_write, check_tokens
from ...quantized.dequantize import dequantize
from .capacity import make_room
from .forward_pass import FLOAT_KEYS, ForwardPass
from .states import READ_ONLY, LazyStates, ReadOnly, Visible, gradient_guard
from .storage import Storage

OP = "QuantizedCache"


class Scheme(NamedTuple):
    format: str
    group_size: int | None
    symmetric: bool


def token_count(keys: Any, values: Any) -> int:
    """Of new tokens. What has none gets a number that leads to the checks."""
    return keys.size(2) if isinstance(keys, Tensor) and isinstance(values, Tensor) and keys.ndim == 4 else sys.maxsize


class QuantizedLayer(CacheLayerMixin):
    """It grows and shrinks with what it holds. Its length is an int."""

    is_croppable = True
    storage: Storage  # Once it is initialized.
    position: Any = None  # The length as a tensor, in a layer whose steps do not count on the host.
    forward_pass = ForwardPass()
    owes_gradient = False  # Whether a token came with a graph, which its codes have lost.

    def __init__(self, scheme: Scheme, sliding_window: int | None) -> None:
        self.scheme = scheme
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.record_past = False
        self.is_initialized = False
        self.room = -1  # The length up to which the buffers need not change.

    def reset(self) -> None:
        if self.is_initialized:
            del self.storage
        self.forward_pass = ForwardPass()
        self.owes_gradient = False
        self.is_initialized = False
        self.room = -1

    def __copy__(self) -> "QuantizedLayer":
        """Steps write in place, so a copy needs codes of its own to be as independent as a `DynamicLayer`'s."""
        return copy.deepcopy(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of an earlier release has `stored`, two `QTensor`s. Its tokens are written anew."""
        if "stored" not in state:
            self.__dict__.update(state)
            return
        old = state["scheme"]
        scheme = Scheme(old["format"], max(old["block_shape"][3], 0) or None, old["symmetric"])
        QuantizedLayer.__init__(self, scheme, state["sliding_window"])
        self.record_past = state["record_past"]
        if state["end"] > state["first"]:
            gone = state["cumulative_length"] - (state["end"] - state["first"])
            index = torch.arange(state["first"] - gone, state["end"]).clamp_(min=state["first"])
            self.update(*(dequantize(q, state["dtype"])[:, :, index] for q in state["stored"]))
            self.storage.forget(gone)

    def offload(self) -> None:
        if self.is_initialized:
            self.storage.move("cpu")

    def prefetch(self) -> None:
        if self.is_initialized:
            self.storage.move(self.device)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes if self.is_initialized else 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._initialize(key_states, value_states, 0, 0)

    def _initialize(self, keys: Tensor, values: Tensor, blocks: int, slots: int) -> None:
        dtype = torch.promote_types(keys.dtype, values.dtype)
        self.storage = Storage(cache_layout(*self.scheme, keys.size(3), values.size(3), dtype), keys, blocks, slots)
        self.dtype = keys.dtype
        self.device = keys.device
        self.is_initialized = True

    def _check(self, keys: Any, values: Any) -> None:
        """Before anything changes. A step that changes nothing before its write leaves this to that op."""
        for name, states in (("keys", keys), ("values", values)):
            checks.tensor(OP, name, states, FLOATS)
            if states.ndim != 4 or states.size(3) == 0:
                raise RuntimeError(
                    f"{OP}: {name} has shape {list(states.shape)}, expected [batch, heads, tokens, features]"
                )
        if self.is_initialized:
            check_tokens(OP, keys, values, self.storage.layout, self.storage.buffers.recent)
        else:
            check_tokens(OP, keys, values, cache_layout(*self.scheme, keys.size(3), values.size(3), keys.dtype), keys)

    def needs_mask(self, queries: int) -> bool:
        """Whether a pass rounds a block, or may unmask a token. Reading a mask is a sync, and compiled code cannot."""
        if torch.compiler.is_compiling():
            return False
        if not self.is_initialized:
            return coded(queries) > 0
        storage = self.storage
        return storage.masked is not None or coded(storage.length + queries) > coded(storage.length)

    def live_tokens(self, mask: Any, queries: int) -> Tensor | None:
        """`ForwardPass.live`, from the `attention_mask` of a forward pass. Only the host can set masked keys aside."""
        return mask.bool().cpu() if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def begin(self, forward_pass: ForwardPass) -> None:
        self.forward_pass = forward_pass
        if self.is_initialized and self.storage.masked is not None:
            if self.is_sliding:
                self._slide()
            self.storage.unmask(forward_pass.live)

    def _live_for(self, keys: Any, count: int) -> Tensor | None:
        """`ForwardPass.live`, if these keys belong to that pass."""
        _, queries, live = self.forward_pass
        return live if live is not None and queries == count and live.size(0) == keys.size(0) else None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Appends the tokens, and gives all that their queries may see. The new ones among these are exact."""
        count = token_count(key_states, value_states)
        if not self.is_initialized or count > MAX_DECODE_QUERIES or self.storage.length + count > self.room:
            self._check(key_states, value_states)
            if not self.is_initialized:
                self.lazy_initialization(key_states, value_states)
            self._fit(self.storage.length + count)
        start = self.storage.length
        end = start + count
        first = max(start - self.sliding_window + 1, 0) if self.sliding_window else 0
        live = self._live_for(key_states, count)
        masked = None
        if live is not None and coded(end) > coded(start) and live.size(1) == end:
            self._check(key_states, value_states)
            live, masked = self.storage.set_aside(key_states, live)
        result = self._append(key_states, value_states, None if masked is None else live, None, end, first, start)
        if masked is not None:
            self.storage.keep(masked)
        self.storage.length = end
        return result

    def _append(
        self,
        keys: Tensor,
        values: Tensor,
        live: Tensor | None,
        position: Tensor | None,
        end: int,
        first: int,
        start: int | Tensor,
    ) -> tuple[Any, Any]:
        """Writes at `start`, and gives the positions `first` to `end`. With a `position`, `end` is the capacity."""
        layout = self.storage.layout
        buffers = self.storage.buffers
        format = self.scheme.format
        count = keys.size(2)
        guard = None
        written = (keys, values)
        if torch.is_grad_enabled() and (self.owes_gradient or keys.requires_grad or values.requires_grad):
            guard = gradient_guard(keys, values)
            written = (keys.detach(), values.detach())
        if live is not None:
            live = live.to(keys.device)
        # A long write turns some of its own tokens into codes, and may overwrite what its first queries see.
        floats = read(layout, buffers, first, end, start, layout.dtype) if count > MAX_DECODE_QUERIES else None
        cache_write(*buffers, *written, live, position, end, format, layout.group)
        if floats is not None:
            for target, new in zip(floats, written, strict=True):
                target.index_copy_(2, torch.arange(count, device=new.device) + (start - first), new.to(target.dtype))
        if position is not None:
            position.add_(count)
        if guard is not None:
            self.owes_gradient = True
        span = self.sliding_window - 1 + count if self.sliding_window else end
        if position is None:
            self.storage.version += 1
        visible = Visible(self.storage, format, position, first, end, span, guard, floats)
        lazy_keys = LazyStates(visible, 0, keys.dtype)
        lazy_values = LazyStates(visible, 1, values.dtype)
        if floats is None and self.forward_pass.takes_codes:
            return lazy_keys, lazy_values
        if not (self.forward_pass.takes_codes or self.forward_pass.queries or torch.compiler.is_compiling()):
            FLOAT_KEYS[lazy_keys.floats()] = self
        return lazy_keys.floats(), lazy_values.floats()

    def _window_blocks(self) -> int:
        """With so many, a ring holds what any later query can see."""
        return max(-(-(self.sliding_window - 1) // BLOCK), 1) if self.sliding_window else sys.maxsize

    def _window_start(self) -> int:
        """The first position that a later query can see, or 0 while a crop may need more."""
        return self.storage.length - self.sliding_window + 1 if self.sliding_window and not self.record_past else 0

    def _slide(self) -> None:
        self.storage.forget(self._window_start())

    def _fit(self, length: int) -> None:
        self._slide()
        most = sys.maxsize if self.record_past else self._window_blocks()
        self.room = make_room(self.storage, length, most, self.is_sliding)

    def _live(self, side: int) -> Tensor | None:
        if not self.is_initialized:
            return None
        read_lengths([self])
        storage = self.storage
        first = max(storage.first, self._window_start())
        with torch.inference_mode(False):  # Inference tensors do not count their writes.
            floats = read(storage.layout, storage.buffers, first, storage.length, storage.length, storage.layout.dtype)
            return floats[side].as_subclass(ReadOnly)

    def _refuse_assignment(self, states: Any) -> NoReturn:
        raise AttributeError(READ_ONLY)

    keys = property(lambda self: self._live(0), _refuse_assignment)
    values = property(lambda self: self._live(1), _refuse_assignment)

    def get_seq_length(self) -> Any:
        return self.storage.length if self.is_initialized else 0

    cumulative_length = property(lambda self: self.get_seq_length())

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many tokens the next update gives, and the position of the first in the sequence."""
        length = self.get_seq_length()
        hidden = max(length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return length - hidden + query_length, hidden

    def activate_past_recording(self, **kwargs: Any) -> None:
        """A window then slides only at `crop`, so that draft tokens can be taken back."""
        if self.is_sliding and not self.record_past:
            if self.is_initialized:
                self._slide()
            self.record_past = True
            self.room = -1

    def crop(self, tokens_to_remove: int) -> None:
        crop_layers([self], tokens_to_remove)

    def cropped_length(self, count: int) -> int:
        """It raises if the window would need tokens that are gone."""
        self._slide()
        length = max(self.storage.length - count, 0)
        if length and self.sliding_window and max(length - self.sliding_window + 1, 0) < self.storage.first:
            raise RuntimeError("crop: the sliding window has moved on; call activate_past_recording() first")
        return length

    def crop_to(self, length: int) -> None:
        if length == 0:
            self.storage.clear()
        elif length < self.storage.length:
            self.storage.crop(length)
        self._after_crop(length)

    def _after_crop(self, length: int) -> None:
        if self.sliding_window:
            self.storage.forget(length - self.sliding_window + 1)
        self._fit(length)

    def reorder_cache(self, beam_idx: Tensor, parents: np.ndarray | None = None) -> None:
        """`parents` is `read_beams` of `beam_idx`, from a caller that reads it once for all layers."""
        if self.is_initialized:
            parents = read_beams(beam_idx, [self]) if parents is None else parents
            self._slide()
            is_in_place = len(parents) == self.storage.sequences
            index = beam_idx.to(self.device)
            self.storage.reorder(index, parents)
            self._after_selection(index, is_in_place)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            sequences = self.storage.sequences
            index = torch.arange(sequences, device=self.device).repeat_interleave(repeats)
            self.reorder_cache(index, np.arange(sequences).repeat(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            index = torch.arange(self.storage.sequences, device=self.device)[indices]
            self.storage.select(index)
            self._after_selection(index, is_in_place=False)

    def _after_selection(self, index: Tensor, is_in_place: bool) -> None:
        self._forget_padding()

    def _forget_padding(self) -> None:
        if self.forward_pass.live is not None:
            self.forward_pass = ForwardPass(self.forward_pass.takes_codes)


def read_lengths(layers: Sequence[QuantizedLayer], *others: Tensor) -> list[int]:
    """Brings the lengths of initialized layers to the host, and gives the numbers in `others`, in one sync."""
    fixed = [layer for layer in layers if layer.position is not None]
    parts = [*(layer.position[None] for layer in fixed), *others]
    if not parts:
        return []
    numbers = (torch.cat([part.to(parts[0].device) for part in parts]) if len(parts) > 1 else parts[0]).tolist()
    for layer, length in zip(fixed, numbers, strict=False):
        layer.storage.length = length
    return numbers[len(fixed) :]


def read_beams(beam_idx: Tensor, layers: Sequence[QuantizedLayer]) -> np.ndarray:
    """The checked indices on the host."""
    checks.tensor("reorder_cache", "beam_idx", beam_idx)
    if beam_idx.ndim != 1 or beam_idx.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"reorder_cache: got {beam_idx.dtype} of shape {list(beam_idx.shape)}, expected a vector of int32 or int64"
        )
    parents = np.array(read_lengths(layers, beam_idx), dtype=np.int64)
    batch = layers[0].storage.sequences
    outside = parents[(parents < 0) | (parents >= batch)]
    if len(outside):
        raise IndexError(f"reorder_cache: index {outside[0]} is out of range for {batch} sequences")
    return parents


def crop_layers(layers: Sequence[QuantizedLayer], tokens_to_remove: int, others: Sequence[Any] = ()) -> None:
    """All of them, or none. `generate()` may call `crop(0)` at each step, so that does not sync.

    `others` are layers of transformers. They cannot be asked beforehand, so they go first.
    """
    count = -checks.integer("crop", "tokens_to_remove", tokens_to_remove)
    if count < 0:
        raise ValueError(f"crop: got {tokens_to_remove}, expected minus the number of tokens to remove")
    layers = [layer for layer in layers if layer.is_initialized and (count or layer.record_past)]
    read_lengths(layers)
    lengths = [layer.cropped_length(count) for layer in layers]
    for other in others:
        other.crop(tokens_to_remove)
    for layer, length in zip(layers, lengths, strict=True):
        layer.crop_to(length)
