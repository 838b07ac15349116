"""Compares a call on DTensors with the same call on full tensors."""

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_leaves

R = Replicate()
P = Partial()
S = Shard
PLAIN = None


def distribute(tensor, mesh, placements):
    """A leaf with the value of `tensor`, which every rank has. The terms of a partial one differ between ranks."""
    tensor = tensor.detach().to(mesh.device_type)
    if placements is PLAIN:
        return tensor
    placements = placements if isinstance(placements, tuple) else (placements,)
    replicated = DTensor.from_local(tensor.clone(), mesh, [R] * mesh.ndim)
    shard = replicated.redistribute(placements=[R if one == P else one for one in placements]).to_local()
    for dim, one in enumerate(placements):
        if one == P:
            shard = shard * (mesh.size(dim) if mesh.get_local_rank(dim) == 0 else -1)
    return DTensor.from_local(shard, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def assert_equal(got, expected, **tolerance):
    assert isinstance(got, DTensor)
    assert got.shape == expected.shape
    mesh = got.device_mesh
    own = distribute(expected, mesh, tuple(R if one.is_partial() else one for one in got.placements))
    assert got.to_local().shape == own.to_local().shape
    torch.testing.assert_close(got.full_tensor().cpu(), expected, equal_nan=True, **tolerance)


def compare(
    mesh, function, tensors, placements, *, gives=None, collectives=None, grads=None, through=None, **tolerance
):
    """Asserts that the results, and the gradients of all floats, are those of one process. Returns the gradients.

    Args:
        gives: The placement that the first result must have.
        collectives: How many the forward and the backward must each make.
        grads: The placement of the results' gradients. By default it is that of the results.
        through: What the call on DTensors is wrapped in, such as `torch.compile`.
    """
    full_tensors = [tensor.detach().clone() for tensor in tensors]
    shards = [distribute(tensor, mesh, where) for tensor, where in zip(tensors, placements, strict=True)]
    floats = [n for n, tensor in enumerate(tensors) if tensor.is_floating_point() or tensor.is_complex()]
    for n in floats:
        full_tensors[n].requires_grad_(), shards[n].requires_grad_()
    try:
        expected = tree_leaves(function(*full_tensors))
        results, forward = _counted(collectives, through(function) if through else function, *shards)
        results = tree_leaves(results)
        for got, wanted in zip(results, expected, strict=True):
            assert_equal(got.detach(), wanted.detach(), **tolerance)
        assert gives is None or results[0].placements == (gives if isinstance(gives, tuple) else (gives,))

        pairs = [(got, wanted) for got, wanted in zip(results, expected, strict=True) if wanted.requires_grad]
        gradients = ()
        backward = 0
        if pairs:
            results, expected = zip(*pairs, strict=True)
            seeds = [torch.randn_like(wanted) for wanted in expected]
            placed = [
                distribute(seed, mesh, grads or tuple(R if one.is_partial() else one for one in got.placements))
                for seed, got in zip(seeds, results, strict=True)
            ]
            gradients, backward = _counted(
                collectives, torch.autograd.grad, results, [shards[n] for n in floats], placed
            )
            wanted_gradients = torch.autograd.grad(expected, [full_tensors[n] for n in floats], seeds)
            for got, wanted in zip(gradients, wanted_gradients, strict=True):
                assert_equal(got, wanted, **tolerance)
        assert collectives is None or (forward, backward) == collectives, f"collectives: {forward}, {backward}"
    except Exception as error:
        error.add_note(f"{function}, shapes {[list(tensor.shape) for tensor in tensors]}, {placements}, grads {grads}")
        raise
    return gradients


def _counted(wanted, function, *args):
    if wanted is None:
        return function(*args), None
    with CommDebugMode() as mode:
        return function(*args), mode.get_total_counts()
