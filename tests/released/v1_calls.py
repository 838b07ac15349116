"""The calls that the files in `v1/` were made from. They reach every op of that release."""

import torch

import ops


def inputs():
    random = torch.Generator().manual_seed(0)
    x, weight, gates = (torch.randn(shape, generator=random) for shape in [(9, 6), (3, 4, 6), (9, 2)])
    return x, weight, gates, torch.tensor([4, 0, 2, 3]), torch.arange(18).view(9, 2) % 4 - 1


def public_calls(x, weight, gates, lengths, index):
    q = ops.quantize(x, "int4", block_shape=(2, 3), symmetric=False)
    scale = x[::2, :2].abs()
    learned = ops.QTensor.from_codes(q.codes(), scale, format="int4", block_shape=(2, 3))
    picks = torch.arange(3) * 2
    moved = [
        ops.quantized_repeat(learned, 2, 1),
        ops.quantized_repeat_interleave(learned, 2, 1),
        ops.quantized_repeat_interleave(learned, index[:, 0] + 1, 0, output_size=8),
        ops.quantized_index_select(learned, 1, picks),
        ops.quantized_cat([q, q], 1),
        ops.quantized_unfold(q, 1, 3, 2),
    ]
    return (
        *(ops.segment_reduce(x, reduce, lengths=lengths, initial=1.0) for reduce in ("sum", "mean", "max", "prod")),
        ops.segment_expand(x[:4], lengths=lengths, size=9),
        ops.segment_softmax(x, lengths=lengths),
        ops.segment_logsumexp(x, lengths=lengths).clamp(min=-9),
        ops.compat.segment_min_csr(x, lengths.cumsum(0))[0],
        *map(ops.dequantize, moved),
        ops.dequantize_repeat_interleave(learned, 3, 0),
        ops.dequantize_repeat_interleave(learned, index[:, 0] + 1, 0, output_size=8),
        ops.switch_linear(index, x, weight, gates=gates),
        ops.switch_rows(index, [torch.neg, torch.sin, torch.square], (x,), gates=gates),
        ops.switch(lengths[1], [torch.cos, torch.sin], (x,)),
    )


def backward_ops(x, weight, gates, lengths, index):
    """The ops that only a backward reaches, and which an exported training step holds."""
    fanout = torch.ops.fanout
    (order, inverse, _) = ops.route(index, 3)
    offsets = fanout.segment_offsets(lengths, 0, [], 9, None, False, "op", "lengths")
    grad = x[:4]
    output, ties = fanout.segment_reduce_and_ties(x, offsets, 0, "max", None)
    return (
        fanout.segment_reduce_backward(grad, output, x, ties, offsets, 0, "max", None),
        fanout.segment_place(grad, offsets[:-1, None].expand(4, 6), offsets, 0, 9),
        fanout.segment_softmax_backward(x, x.sigmoid(), offsets, 0, False),
        fanout.segment_logsumexp_backward(grad, x, offsets, 0),
        fanout.quantized_block_sum(x, 0, 2),
        fanout.quantized_index_sum(grad, 0, lengths, 5),
        fanout.dot_rows(x, x.repeat(2, 1), order, inverse.view(9, 2)),
        *fanout.switch_linear_backward(x[:, :4], index, x, weight, None, gates, 11),
    )


class EveryOp(torch.nn.Module):
    def forward(self, *given):
        return *public_calls(*given), *backward_ops(*given)
