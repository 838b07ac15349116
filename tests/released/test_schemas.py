"""A released schema stays, and may only grow by trailing optional arguments."""

import pytest
import torch

import ops  # noqa: F401

from .schemas import released_schemas


def described(arguments):
    return [(each.name, str(each.real_type), each.kwarg_only, each.is_write) for each in arguments]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_released_schemas_only_grow_by_optional_arguments(version):
    for released in released_schemas(version):
        current = getattr(torch.ops.fanout, released.name.removeprefix("fanout::")).default._schema
        count = len(released.arguments)
        assert described(current.arguments[:count]) == described(released.arguments), current
        assert all(each.has_default_value() for each in current.arguments[count:]), current
        assert described(current.returns) == described(released.returns), current
