"""One layer of a `QuantizedCache`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..._core.dtypes import as_integers
from ...quantized.api import dequantize, quantize_into
from ...quantized.qtensor import QTensor
from .options import NAME


def _with_room(tokens: int) -> int:
    """A tenth more keeps int8 under 30% of float32, and copies each token about ten times in all."""
    return tokens + max(tokens // 10, 16)


def _tokens_of(q: QTensor, first: int, count: int) -> QTensor:
    """`q.narrow(2, first, count)` of our own storage, in a third of the time."""
    zero_point = None if q.zero_point is None else q.zero_point.narrow(2, first, count)
    data, scale = q.data.narrow(2, first, count), q.scale.narrow(2, first, count)
    return QTensor(data, scale, zero_point, q.format, q.block_shape, q._padding)


def _parts(stored: list[QTensor]) -> list[Tensor]:
    """Each has the tokens along its third dimension."""
    return [part for q in stored for part in (as_integers(q.data), q.scale, q.zero_point) if part is not None]


def notice_reader(module: Any, keys: Tensor, values: Tensor) -> None:
    """Our attention calls this with its floats. If they are a layer's own, it can have that layer's codes from now on.

    Some models compute on what the cache gives them before they attend, and so must go on getting floats.
    """
    layer, other = (getattr(states, "_fanout_layer", None) for states in (keys, values))
    if layer is other and layer is not None:
        layer.reader = getattr(module, "config", None)


class QuantizedLayer(CacheLayerMixin):
    """`stored` has the keys and the values, each `[batch, heads, room, features]`. Tokens `first` to `end` are live.

    After a reordering, `agreed[i, j]` is a number of leading tokens that sequences `i` and `j` have in common.
    """

    is_croppable = True

    def __init__(self, scheme: dict[str, Any], sliding_window: int | None, may_hand_over_codes: bool) -> None:
        self.scheme, self.may_hand_over_codes = scheme, may_hand_over_codes
        self.sliding_window, self.is_sliding, self.record_past = sliding_window, sliding_window is not None, False
        self.reset()

    def reset(self) -> None:
        self.stored: list[QTensor] = []
        self.reader: Any = None  # The config of the model whose attention takes the codes.
        self.agreed: Tensor | None = None
        self.first = self.end = self.cumulative_length = 0
        self.is_initialized = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the reader's config would miss a change of its attention."""
        return vars(self) | {"reader": None}

    def offload(self) -> None:
        self.stored = [q.to("cpu", non_blocking=True) for q in self.stored]

    def prefetch(self) -> None:
        self.stored = [q.to(self.device, non_blocking=True) for q in self.stored]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        self.stored = [self._zeros(states.shape, _with_room(states.size(2))) for states in (key_states, value_states)]

    def _zeros(self, like: Sequence[int], room: int) -> QTensor:
        with torch.inference_mode(False):  # Or else no later call outside that mode could write.
            return QTensor.zeros((*like[:2], room, like[3]), **self.scheme, device=self.device)

    def _move(self, room: int) -> None:
        """Copies the live tokens to the start of new storage."""
        count, moved = self.end - self.first, [self._zeros(q.shape, room) for q in self.stored]
        for new, old in zip(_parts(moved), _parts(self.stored), strict=True):
            new[:, :, :count] = old[:, :, self.first : self.end]
        self.stored, self.first, self.end = moved, 0, count

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Appends the tokens, and gives all that their queries may see."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        count, visible = key_states.size(2), self.get_mask_sizes(key_states.size(2))[0]
        if value_states.size(2) != count:
            raise RuntimeError(f"QuantizedCache: got values of {value_states.size(2)} tokens, expected {count}")
        if self.end + count > self.stored[0].data.size(2):
            self._move(_with_room(self.end - self.first + count))
        for q, states in zip(self.stored, (key_states, value_states), strict=True):
            quantize_into(q, states, 2, self.end)
        self.end, self.cumulative_length = self.end + count, self.cumulative_length + count
        keys, values = (_tokens_of(q, self.end - visible, visible) for q in self.stored)
        if self.is_sliding and not self.record_past:
            self._slide()
        if self.reader is not None and self.reader._attn_implementation == NAME:
            return keys, values
        floats: Any = dequantize(keys, key_states.dtype), dequantize(values, value_states.dtype)
        if self.may_hand_over_codes:
            floats[0]._fanout_layer = floats[1]._fanout_layer = self
        return floats

    def _slide(self) -> None:
        """Forgets what no later query can see, and frees the room of a long prompt."""
        assert self.sliding_window is not None
        self.first = max(self.first, self.end - self.sliding_window + 1)
        if self.stored and self.stored[0].data.size(2) > 2 * _with_room(self.sliding_window):
            self._move(_with_room(self.sliding_window))

    def _live(self, side: int) -> Tensor | None:
        return dequantize(self.stored[side][:, :, self.first : self.end], self.dtype) if self.stored else None

    keys = property(lambda self: self._live(0))
    values = property(lambda self: self._live(1))

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many tokens the next update gives, and the place of the first in the sequence."""
        hidden = max(self.cumulative_length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return self.cumulative_length - hidden + query_length, hidden

    def activate_past_recording(self, **kwargs: Any) -> None:
        """A window then slides only at `crop`, so that guessed tokens can be taken back."""
        self.record_past = self.is_sliding

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop: got {tokens_to_remove}, expected minus the number of tokens to remove")
        count = min(-int(tokens_to_remove), self.cumulative_length)
        needed = min(self.cumulative_length - count, self.sliding_window - 1 if self.sliding_window else self.end)
        if self.end - self.first - count < needed:
            raise RuntimeError("crop: the sliding window has moved on; call activate_past_recording() first")
        self.end, self.cumulative_length = self.end - count, self.cumulative_length - count
        if self.agreed is not None:
            self.agreed = self.agreed.clamp(max=self.cumulative_length)
        if self.is_sliding:
            self._slide()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams differ in their last few tokens, so only those are copied, in place."""
        if not self.stored:
            return
        batch, length, parents = self.stored[0].data.size(0), self.cumulative_length, beam_idx.cpu().long()
        agreed = parents.new_zeros(batch, batch) if self.agreed is None else self.agreed.clone()
        inherited, index = agreed.fill_diagonal_(length).index_select(0, parents), beam_idx.to(self.device)
        if 0 < batch == len(parents):
            first = max(self.first, self.end - length + int(inherited.diagonal().min()))
            for part in _parts(self.stored) if first < self.end else ():
                tail = part.narrow(2, first, self.end - first)
                tail.copy_(tail.index_select(0, index))
        else:
            # Each sequence needs scales of its own, where `quantized_index_select` would share a single one's.
            selected = [self._zeros((len(index), *q.shape[1:]), q.shape[2]) for q in self.stored]
            for new, old in zip(_parts(selected), _parts(self.stored), strict=True):
                torch.index_select(old, 0, index, out=new)
            self.stored = selected
        self.agreed = inherited.index_select(1, parents)

    def _sequences(self) -> Tensor:
        return torch.arange(self.stored[0].data.size(0), device=self.device)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.stored:
            self.reorder_cache(self._sequences().repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.stored:
            self.reorder_cache(self._sequences()[indices])
