"""`QTensor`s go through slices, copies, conversions, files and writes, beside plain tensors of floats that do the same.

A write must show in exactly the tensors whose floats it shows in, or be refused for a reason that the manual gives.
"""

import copy
import io
import math
import pickle
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from torch.utils._pytree import tree_map

import ops

from .reference import PACKED_BITS, assert_same_bits, dequantize

SCHEMES = [("int8", True), ("uint8", False), ("int4", True), ("uint4", True), ("uint2", False), ("float8_e4m3fn", True)]
MOST_ELEMENTS = 300
MOST_TENSORS = 8
seeds = st.randoms(use_true_random=True)


class Pair(NamedTuple):
    q: ops.QTensor
    floats: torch.Tensor
    takes_writes: bool = True


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def block_of(q, dim):
    return max(q.shape[dim], 1) if q.block_shape[dim] == -1 else q.block_shape[dim]


def draw_range(draw, q, dim):
    """Mostly of whole blocks. Gives the start, the length, and whether they are."""
    size = q.shape[dim]
    block = block_of(q, dim)
    ends = [*range(0, size, block if draw.random() < 0.6 else 1), size]
    start, stop = sorted(draw.sample(ends, 2))
    return start, stop - start, start % block == 0 and (stop % block == 0 or stop == size)


def shares_codes(q, other):
    return q.data.untyped_storage().data_ptr() == other.data.untyped_storage().data_ptr()


class Tensors(RuleBasedStateMachine):
    @initialize(scheme=st.sampled_from(SCHEMES), draw=seeds)
    def start(self, scheme, draw):
        shape = [draw.randint(1, 4) for _ in range(draw.randint(1, 2))] + [draw.randint(2, 9)]
        blocks = [draw.choice((-1, 1, 1, 2, 3, 4)) for _ in shape]
        q = ops.quantize(self.values(draw, shape), scheme[0], block_shape=blocks, symmetric=scheme[1])
        self.pairs = [Pair(q, dequantize(q))]
        self.natives = []

    def values(self, draw, shape):
        generator = torch.Generator().manual_seed(draw.randrange(1 << 30))
        return torch.randn(shape, generator=generator) * draw.choice((0.01, 1, 100))

    def keep(self, *fields):
        if 0 < fields[1].numel() <= MOST_ELEMENTS:
            self.pairs = [*self.pairs, Pair(*fields)][-MOST_TENSORS:]

    def pick(self, draw):
        pair = draw.choice(self.pairs)
        return *pair, draw.randrange(pair.q.ndim)

    @rule(draw=seeds)
    def take_a_slice(self, draw):
        q, floats, takes_writes, dim = self.pick(draw)
        start, length, is_whole = draw_range(draw, q, dim)
        packing = 8 // PACKED_BITS.get(q.format, 8) if dim == q.ndim - 1 else 1
        is_view = start % packing == 0 and (q.block_shape[dim] == -1 or start % block_of(q, dim) == 0)
        if length == 1 and q.ndim > 1 and draw.random() < 0.5:
            is_view = is_view and packing == 1
            piece = q[(*[slice(None)] * dim, start)]
            floats = floats.select(dim, start)
        else:
            piece = q.narrow(dim, start, length)
            floats = floats.narrow(dim, start, length)
        self.keep(piece, floats if is_view else floats.clone(), takes_writes and is_view and is_whole)

    @rule(draw=seeds)
    def take_windows(self, draw):
        q, floats, _, dim = self.pick(draw)
        window = (dim, draw.randint(1, q.shape[dim]), draw.randint(1, 4))
        windows = ops.quantized_unfold(q, *window)
        if q.ndim < 4:
            self.keep(windows, (floats if shares_codes(windows, q) else floats.clone()).unfold(*window), False)

    @rule(draw=seeds)
    def take_a_copy(self, draw):
        q, floats, _, dim = self.pick(draw)
        count = draw.randint(1, 2)
        index = torch.tensor(draw.choices(range(q.shape[dim]), k=2))
        repeats = [count] * draw.randint(0, q.ndim < 3) + [count if axis == dim else 1 for axis in range(q.ndim)]
        ours, plain = draw.choice(
            [
                (lambda: ops.quantized_repeat(q, repeats), floats.repeat(repeats)),
                (lambda: ops.quantized_repeat_interleave(q, count, dim), floats.repeat_interleave(count, dim)),
                (lambda: ops.quantized_index_select(q, dim, index), floats.index_select(dim, index)),
                (lambda: ops.quantized_cat([q] * count, dim), torch.cat([floats] * count, dim)),
                (q.clone, floats.clone()),
            ]
        )
        self.keep(ours(), plain)

    @rule(draw=seeds)
    def convert(self, draw):
        """Whatever shares the codes must share all."""
        q, floats, takes_writes, _ = self.pick(draw)
        if draw.random() < 0.5:
            result = ops.QBuffer(q).half().q
        elif takes_writes or q.format in PACKED_BITS:  # Whoever takes a slice's very parts answers for them.
            result = ops.QTensor.from_codes(
                q.codes(), q.scale, q.zero_point, format=q.format, block_shape=q.block_shape
            )
        else:
            return
        self.keep(result, floats if shares_codes(result, q) else floats.clone())

    @rule(draw=seeds)
    def to_torch_and_back(self, draw):
        q, floats, *_ = self.pick(draw)
        if q.format in ("int4", "float8_e4m3fn") or math.prod(q.scale.shape) != max(q.scale.shape):
            return
        native = q.to_torch()
        self.natives = [(native, floats.clone())]
        self.keep(ops.QTensor.from_torch(native), floats.clone())

    @rule(way=st.sampled_from([copy.deepcopy, through_a_file, lambda value: tree_map(lambda leaf: leaf, value)]))
    def pass_all_on_with_their_views(self, way):
        qs, floats, flags = map(list, zip(*self.pairs, strict=True))
        self.pairs = list(map(Pair, way(qs), way(floats), flags))

    @rule(by_pickle=st.booleans())
    def pass_all_on_apart(self, by_pickle):
        qs = [pair.q for pair in self.pairs]
        by_pickle = by_pickle and "float8" not in qs[0].format  # torch cannot unpickle its own float8 tensors.
        qs = pickle.loads(pickle.dumps(qs)) if by_pickle else tree_map(torch.clone, qs)
        self.pairs = [Pair(q, pair.floats.clone(), pair.takes_writes) for q, pair in zip(qs, self.pairs, strict=True)]

    @rule(draw=seeds)
    def write(self, draw):
        for _ in range(3):
            self.write_once(draw)
            self.values_agree()

    def write_once(self, draw):
        q, floats, takes_writes, dim = self.pick(draw)
        start, length, is_whole = draw_range(draw, q, dim)
        target = floats.narrow(dim, start, length)
        x = self.values(draw, target.shape)
        place = torch.tensor(start) if draw.random() < 0.3 else start
        if not (takes_writes and is_whole):
            with pytest.raises(RuntimeError, match="cut a block" if takes_writes else "read-only"):
                ops.quantize_into(q, x, dim, place)
            return
        ops.quantize_into(q, x, dim, place)
        scheme = {"block_shape": q.block_shape, "symmetric": q.zero_point is None or q.is_centred}
        target.copy_(dequantize(ops.quantize(x, q.format, **scheme, scale_dtype=q.scale.dtype), torch.float32))

    @invariant()
    def values_agree(self):
        for q, floats, _ in self.pairs:
            assert torch.equal(dequantize(q, torch.float32), floats)
        for native, floats in self.natives:
            assert_same_bits(ops.dequantize(native) + 0, floats + 0)


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation functions")
@pytest.mark.parametrize(
    ("name", "examples"),
    [
        ("portable", 60),
        pytest.param("portable", 1000, marks=pytest.mark.slow),
        pytest.param("cpu", 300, marks=pytest.mark.slow),
    ],
)
def test_every_tensor_keeps_the_values_of_its_floats(name, examples):
    with ops.use_backend(name):
        run_state_machine_as_test(Tensors, settings=settings(max_examples=examples, stateful_step_count=20))
