"""The layer of a `QuantizedCache` that has a fixed size, and so compiles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune.gpus import on_host

from ..._torch_private.tensors import assert_on_device, mark_static_address
from ...attention.backends import MAX_DECODE_QUERIES
from ...attention.backends.cache import BLOCK, RECENT, coded
from ...attention.cache_write import full_cache
from .forward_pass import ForwardPass
from .layers import OP, QuantizedLayer, Scheme, read_lengths, token_count
from .storage import lasting, writable

_DRAFT_TOKENS = 64  # That a sliding window can take back, unless it is asked for more.
_UNMASKED = (
    f"{OP}: attention_mask shows a token that it hid while the token was rounded; keep it masked, or leave out "
    "max_cache_len"
)


class FixedLayer(QuantizedLayer):
    """Its buffers never move, and its length is the tensor `position`, so a step is one graph that needs no sync.

    Compiled steps do not count on the host. So `storage.length` is only a lower bound, until `read_lengths`.
    """

    is_compileable = True
    checks_mask = False  # One layer does so for all.
    left_out: Tensor | None = None  # `[batch, max_cache_len]`: the tokens that their blocks' ranges may not hold.

    def __init__(self, scheme: Scheme, sliding_window: int | None, max_cache_len: int) -> None:
        super().__init__(scheme, sliding_window)
        self.max_cache_len = max_cache_len
        self.draft_tokens = _DRAFT_TOKENS

    def reset(self) -> None:
        self.forward_pass = ForwardPass()
        self.owes_gradient = False
        if self.is_initialized:
            self.crop_to(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({name: writable(each) if type(each) is Tensor else each for name, each in state.items()})
        if self.is_initialized:
            self._mark_static()

    def _blocks(self) -> int:
        return min(coded(self.max_cache_len) // BLOCK, self._window_blocks() + -(-self.draft_tokens // BLOCK))

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._initialize(key_states, value_states, self._blocks(), min(self.max_cache_len, RECENT))
        with lasting():
            self.position = torch.zeros((), dtype=torch.int64, device=self.device)
        self._mark_static()

    def _mark_static(self) -> None:
        """Or else a CUDA graph could not write to them."""
        if not torch.compiler.is_compiling():
            for tensor in (*self.storage.buffers, self.position, self.left_out):
                if tensor is not None:
                    mark_static_address(tensor)

    def needs_mask(self, queries: int) -> bool:
        """Only the device knows its length. It also reads the mask, so that is no sync."""
        return True

    def live_tokens(self, mask: Any, queries: int) -> Tensor | None:
        """It has one shape at all steps. `generate()` makes the full mask before a compiled step, and that keeps it."""
        self.checks_mask = True
        if mask is None:
            return None if self.left_out is None else torch.ones_like(self.left_out)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return self.forward_pass.live
        live = mask.bool()
        size = self.max_cache_len
        if live.size(1) > size:  # The host can tell this without asking the device.
            raise RuntimeError(f"{OP}: the cache is full: {live.size(1)} tokens exceed max_cache_len={size}")
        length = self.position.to(live.device) if self.is_initialized else 0
        is_later = torch.arange(-queries, size - queries, device=live.device) >= length
        return F.pad(live, (0, size - live.size(1)), value=True) | is_later

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Appends the tokens. Like a `StaticLayer`, it gives all positions, of which a mask hides the unused."""
        count = token_count(key_states, value_states)
        is_new = not self.is_initialized
        if is_new or count > MAX_DECODE_QUERIES:
            self._check(key_states, value_states)
        is_eager = not torch.compiler.is_compiling()
        known = self.storage.length if is_eager and not is_new else 0
        if known + count > self.max_cache_len:
            raise full_cache(OP, known, count, self.max_cache_len)
        if is_new:
            self.lazy_initialization(key_states, value_states)
        start: int | Tensor = 0 if is_new else self.position
        if is_eager and count > MAX_DECODE_QUERIES and on_host(key_states):  # A prompt then decodes no unused capacity.
            start = int(start)
        live = self._live_for(key_states, count)
        left_out = self._left_out_after(live, count) if self.checks_mask and live is not None else None
        result = self._append(key_states, value_states, live, self.position, self.max_cache_len, 0, start)
        if left_out is not None:
            self._note_left_out(left_out)
        if is_eager:
            self.storage.length += count
        return result

    def _left_out_after(self, live: Tensor, count: int) -> Tensor:
        """A step has no sync, so it cannot round a block anew for a token that is unmasked. It refuses that."""
        live = live.to(self.device)
        positions = torch.arange(self.max_cache_len, device=self.device)
        left_out = ~live & (positions >= coded(self.position)) & (positions < coded(self.position + count))
        if self.left_out is None or self.left_out.shape != live.shape:
            return left_out
        assert_on_device(~(self.left_out & live).any(), _UNMASKED)
        return left_out | self.left_out

    def _note_left_out(self, left_out: Tensor) -> None:
        if self.left_out is not None and self.left_out.shape == left_out.shape:
            self.left_out.copy_(left_out)
        else:
            self.left_out = writable(left_out)
            self._mark_static()

    def get_seq_length(self) -> Any:
        return self.position if self.is_initialized else 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Also for a sliding window, since transformers takes no tensor for the mask's offset."""
        return self.max_cache_len, 0

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        """A window keeps `draft_tokens` more than it shows. transformers passes how many it may take back."""
        self.draft_tokens = max(self.draft_tokens, recurrent_states_to_keep or 0)
        if self.is_initialized and self._blocks() != self.storage.blocks:
            read_lengths([self])
            self._slide()
            self.storage.resize(self._blocks(), self.storage.slots)
            self._mark_static()

    def _slide(self) -> None:
        self.storage.forget()

    def _after_crop(self, length: int) -> None:
        self.position.fill_(length)
        if self.left_out is not None:
            self.left_out[:, length:] = False
        self._forget_padding()

    def _after_selection(self, index: Tensor, is_in_place: bool) -> None:
        super()._after_selection(index, is_in_place)
        if self.left_out is not None:
            self._note_left_out(self.left_out.index_select(0, index))
        if not is_in_place:
            self._mark_static()
