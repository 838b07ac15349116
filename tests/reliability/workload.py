"""One call of each family, large enough for several threads. It raises unless the results are right."""

import torch
from torch.testing import assert_close

import ops
from tests.ops.attention.caches import Cache


def all_families(seed=0, rows=4000, with_autograd=True):
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(-9, 9, (rows, 20), generator=generator).float().requires_grad_()
    pooled = ops.segment_reduce(data, "sum", lengths=torch.tensor([1, rows - 1]))
    assert_close(pooled, torch.stack([data[0], data[1:].sum(0)]))
    if with_autograd:
        assert torch.autograd.grad(pooled, data, torch.ones(2, 20))[0].eq(1).all()

    codes = data.detach().to(torch.int8)
    q = ops.QTensor.from_codes(codes, torch.ones(1, 1), format="int8", block_shape=(-1, -1))
    assert torch.equal(ops.quantized_repeat(q, 4, 1).codes(), codes.repeat(4, 1))

    index = torch.randint(2, (rows,), generator=generator)
    assert_close(
        ops.switch_rows(index, [torch.neg, torch.abs], (data,)), torch.where(index[:, None] == 0, -data, data.abs())
    )

    signs = torch.tensor([-1, 1], dtype=torch.int8).view(2, 1, 1)
    weight = ops.QTensor.from_codes(signs.expand(2, 3, 20), torch.ones(2, 3, 1), format="int4", block_shape=(1, 1, -1))
    mixed = ops.switch_linear(index[:8], data.detach()[:8], weight, route=ops.route(index[:8], 2))
    assert_close(mixed, (data.sum(1) * (2 * index - 1))[:8, None].expand(-1, 3))

    sixes = 6.0 * signs.expand(2, 3, 32)
    weight = ops.quantize(sixes, "float4_e2m1fn", block_shape=(1, 1, 32), scale_dtype=torch.float8_e8m0fnu)
    assert_close(ops.switch_linear(index[:1], torch.ones(1, 32), weight), sixes[index[:1]].sum(2))

    edges = ops.Edges(torch.arange(rows), index, rows, 2)
    sums = torch.zeros(2, 20).index_add(0, index, data)
    assert_close(ops.gather_reduce(data, edges, "sum"), sums)
    assert_close(ops.compat.scatter_sum(data[:, :3], index, 0, dim_size=2), sums[:, :3])
    rectified = ops.gather_reduce(data, edges, "sum", addend=data, activation="relu")
    assert_close(rectified, torch.zeros(2, 20).index_add(0, index, 2 * data.relu()))
    scores = ops.edge_score(data[:, None], sums[:, None], torch.ones(1, 20), edges, negative_slope=0.0)
    assert_close(scores[:, 0], (data + sums[index]).relu().sum(1))

    tokens = data.detach()[None, None, :, :16]
    cache = ops.QTensor.zeros((1, 1, rows + 3, 16), "int8", block_shape=(1, 1, 1, -1))
    ops.quantize_into(cache, tokens, 2, 0)
    attended = ops.quantized_attention(torch.zeros(1, 2, 1, 16), cache, cache, lengths=torch.tensor([rows]))
    assert_close(attended, tokens.mean(2).expand(1, 2, 1, 16), rtol=0, atol=9 / 254)  # Half a step of the codes.
    attended = Cache(tokens, tokens, "int4", rows).write(tokens, tokens).attend(torch.zeros(1, 2, 1, 16))
    assert_close(attended, tokens.mean(2).expand(1, 2, 1, 16), rtol=0, atol=9 / 8)  # One step.
    return seed


class Dataset(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return all_families(index, with_autograd=False)  # torch refuses a backward in a forked child.
