"""One layer of a `QuantizedCache`."""

import copy
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..._core.dtypes import as_integers
from ..._torch_private.tensors import pytree
from ...quantized.qtensor import QTensor
from ...quantized.quantize import quantize_into
from .beams import Prefixes
from .options import NAME
from .states import READ_ONLY, LazyStates, ReadOnly, dequantized, gradient_guard

# A short cache grows by up to so many tokens, as far as they fit into so many bytes, so that it is seldom reallocated.
_SPARE_TOKENS = 16
_SPARE_BYTES = 32 * 1024


def _tokens_of(q: QTensor, first: int, count: int) -> QTensor:
    """`q.narrow(2, first, count)`, without the checks that our own storage does not need."""
    zero_point = None if q.zero_point is None else q.zero_point.narrow(2, first, count)
    data = q.data.narrow(2, first, count)
    scale = q.scale.narrow(2, first, count)
    return QTensor(data, scale, zero_point, q.format, q.block_shape, q.padding)


def _parts(stored: list[QTensor]) -> list[Tensor]:
    """Each has the tokens along its third dimension."""
    return [part for q in stored for part in (as_integers(q.data), q.scale, q.zero_point) if part is not None]


def notice_reader(module: Any, keys: Tensor, values: Tensor) -> None:
    """Our attention calls this with its floats. If they are a layer's own, it can have that layer's codes from now on.

    Some models compute on what the cache gives them before they attend, and so may as well go on getting floats.
    """
    layer = getattr(keys, "_fanout_layer", None)
    if layer is getattr(values, "_fanout_layer", None) and layer is not None:
        layer.reader = getattr(module, "config", None)


def read_beams(beam_idx: Tensor, batch: int) -> np.ndarray:
    """The indices on the host. On a GPU this waits for the device."""
    if beam_idx.ndim != 1 or beam_idx.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"reorder_cache: got {beam_idx.dtype} of shape {list(beam_idx.shape)}, expected a vector of int32 or int64"
        )
    parents = np.array(beam_idx.tolist(), dtype=np.int64)
    outside = parents[(parents < 0) | (parents >= batch)]
    if len(outside):
        raise IndexError(f"reorder_cache: index {outside[0]} is out of range for {batch} sequences")
    return parents


class QuantizedLayer(CacheLayerMixin):
    """`stored` has the keys and the values, each `[batch, heads, capacity, features]`, live from `first` to `end`."""

    is_croppable = True
    prefixes: Prefixes | None = None  # What reordering has made the sequences share.
    owes_gradient = False  # Whether a token came with a graph, which its codes have lost.

    def __init__(self, scheme: dict[str, Any], sliding_window: int | None) -> None:
        self.scheme = scheme
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.stored: list[QTensor] = []
        self.reader: Any = None  # The config of the model whose attention takes the codes.
        self.prefixes = None
        self.owes_gradient = False
        self.first = 0
        self.end = 0
        self.cumulative_length = 0
        self.is_initialized = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the reader's config would miss a change of its attention."""
        return vars(self) | {"reader": None}

    def __copy__(self) -> "QuantizedLayer":
        """Steps write in place, so a copy needs codes of its own to be as independent as a `DynamicLayer`'s."""
        return copy.deepcopy(self)

    def offload(self) -> None:
        self.stored = [q.to("cpu", non_blocking=True) for q in self.stored]

    def prefetch(self) -> None:
        self.stored = [q.to(self.device, non_blocking=True) for q in self.stored]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype = key_states.dtype
        self.device = key_states.device
        shapes = [(*states.shape[:2], 0, states.size(3)) for states in (key_states, value_states)]
        with torch.inference_mode(False):
            self.stored = [QTensor.zeros(shape, **self.scheme, device=self.device) for shape in shapes]
        self.is_initialized = True

    @property
    def sequences(self) -> int:
        return self.stored[0].data.size(0)

    def _spare(self, tokens: int, sequences: int) -> int:
        """A tenth more keeps int8 under 30% of float32, and copies each token about ten times in all."""
        if tokens // 10 >= _SPARE_TOKENS:
            return tokens // 10
        token_bytes = sum(part.size(1) * part.size(3) * part.itemsize for part in _parts(self.stored))
        affordable = _SPARE_BYTES // max(token_bytes * sequences, 1)
        return max(tokens // 10, min(tokens, _SPARE_TOKENS, affordable))

    def _reallocate(self, tokens: int, index: Tensor | None = None) -> None:
        """Copies the live tokens, of all sequences or of those in `index`, to new storage that is made for `tokens`."""
        count = self.end - self.first
        sequences = self.sequences if index is None else len(index)
        capacity = tokens + self._spare(tokens, sequences)

        def resized(part: Tensor) -> Tensor:
            _, heads, _, features = part.shape
            with torch.inference_mode(False):  # Or else no later call outside that mode could write.
                new = torch.zeros(sequences, heads, capacity, features, dtype=part.dtype, device=self.device)
            live = part.narrow(2, self.first, count)
            if index is not None:
                live = as_integers(live).index_select(0, index).view(part.dtype)
            new.narrow(2, 0, count).copy_(live)
            return new

        self.stored = [pytree.tree_map(resized, q) for q in self.stored]
        self.first = 0
        self.end = count

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Appends the tokens, and gives all that their queries may see."""
        count = key_states.size(2)
        if value_states.size(2) != count:
            raise RuntimeError(f"QuantizedCache: got values of {value_states.size(2)} tokens, expected {count}")
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        visible, _ = self.get_mask_sizes(count)
        if self.end + count > self.stored[0].data.size(2):
            self._reallocate(self.end - self.first + count)
        stored_keys, stored_values = self.stored
        quantize_into(stored_keys, key_states, 2, self.end)
        quantize_into(stored_values, value_states, 2, self.end)
        self.end += count
        self.cumulative_length += count
        keys = _tokens_of(stored_keys, self.end - visible, visible)
        values = _tokens_of(stored_values, self.end - visible, visible)
        if self.is_sliding and not self.record_past:
            self._trim()
        guard = None
        if torch.is_grad_enabled() and (self.owes_gradient or key_states.requires_grad or value_states.requires_grad):
            self.owes_gradient = True
            guard = gradient_guard(key_states, value_states)
        if self.reader is not None and self.reader._attn_implementation_internal == NAME:  # The property is slower.
            return LazyStates(keys, key_states.dtype, guard), LazyStates(values, value_states.dtype, guard)
        key_floats: Any = dequantized(keys, key_states.dtype, guard)
        value_floats: Any = dequantized(values, value_states.dtype, guard)
        key_floats._fanout_layer = self
        value_floats._fanout_layer = self
        return key_floats, value_floats

    def _trim(self) -> None:
        """Forgets what no later query can see, and frees capacity that is out of proportion to the rest."""
        if self.sliding_window is not None:
            self.first = max(self.first, self.end - self.sliding_window + 1)
        live = self.end - self.first
        if self.stored and self.stored[0].data.size(2) > live + 2 * self._spare(live, self.sequences):
            self._reallocate(live)

    def _live(self, side: int) -> Tensor | None:
        return ReadOnly.of(self.stored[side][:, :, self.first : self.end], self.dtype) if self.stored else None

    def _refuse_assignment(self, states: Any) -> NoReturn:
        raise AttributeError(READ_ONLY)

    keys = property(lambda self: self._live(0), _refuse_assignment)
    values = property(lambda self: self._live(1), _refuse_assignment)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many tokens the next update gives, and the position of the first in the sequence."""
        hidden = max(self.cumulative_length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return self.cumulative_length - hidden + query_length, hidden

    def activate_past_recording(self, **kwargs: Any) -> None:
        """A window then slides only at `crop`, so that draft tokens can be taken back."""
        self.record_past = self.is_sliding

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop: got {tokens_to_remove}, expected minus the number of tokens to remove")
        count = min(-int(tokens_to_remove), self.cumulative_length)
        needed = min(self.cumulative_length - count, self.sliding_window - 1 if self.sliding_window else self.end)
        if self.end - self.first - count < needed:
            raise RuntimeError("crop: the sliding window has moved on; call activate_past_recording() first")
        self.end -= count
        self.cumulative_length -= count
        if self.prefixes is not None:
            self.prefixes = self.prefixes.cropped(self.cumulative_length)
        self._trim()

    def reorder_cache(self, beam_idx: Tensor, parents: np.ndarray | None = None) -> None:
        """Beams differ in their last few tokens, so only those are copied, in place.

        `parents` is `read_beams` of `beam_idx`, from a caller that reads it once for all layers.
        """
        if not self.stored:
            return
        if parents is None:
            parents = read_beams(beam_idx, self.sequences)
        length = self.cumulative_length
        index = beam_idx.to(self.device)
        prefixes = self.prefixes or Prefixes.unrelated(self.sequences)
        if len(parents) == self.sequences:
            first = max(self.first, self.end - length + prefixes.shared_with(parents, length))
            for part in _parts(self.stored) if first < self.end else ():
                tail = part.narrow(2, first, self.end - first)
                tail.copy_(tail.index_select(0, index))
        else:
            self._reallocate(self.end - self.first, index)
        self.prefixes = prefixes.selected(parents, length)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.stored:
            index = torch.arange(self.sequences, device=self.device).repeat_interleave(repeats)
            self.reorder_cache(index, np.arange(self.sequences).repeat(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.stored:
            self._reallocate(self.end - self.first, torch.arange(self.sequences, device=self.device)[indices])
            self.prefixes = None
