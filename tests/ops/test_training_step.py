"""One training step with all three families is one graph."""

import copy
import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ops

WIDTH = 8

pytestmark = pytest.mark.filterwarnings("ignore:torch.get_autocast_gpu_dtype")


@pytest.fixture(autouse=True)
def portable(fresh_compiler):
    """A graph does not depend on the back end, and this one has no kernels to compile."""
    with ops.use_backend("portable"):
        yield


def inquisitive(x, weight):
    """Asks what layers commonly ask. Every answer shows in the result."""
    gain = torch.nn.init._calculate_correct_fan(weight, "fan_in") ** -0.5
    gain *= 2 if torch.is_complex(x) else 1
    gain *= 1.5 if torch.get_autocast_gpu_dtype() == torch.float16 else 1
    gain *= 0.5 if torch.get_autocast_dtype("cpu") == torch.bfloat16 else 1
    return x * gain


class Model(nn.Module):
    def __init__(self, dtype=torch.float32, checkpointed=False):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (5, WIDTH // 2), dtype=torch.int8))
        self.scale = nn.Parameter(torch.rand(5, 1) / 8)
        self.weight = nn.Parameter(torch.randn(3, WIDTH, WIDTH, dtype=dtype))
        self.bias = nn.Parameter(torch.randn(3, WIDTH, dtype=dtype))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(2))
        self.checkpointed = checkpointed

    def pool(self, x, words, kinds, lengths):
        table = ops.QTensor.from_codes(self.codes, self.scale, format="int4", block_shape=(1, -1))
        x = x + ops.dequantize_repeat(ops.quantized_index_select(table, 0, words), 1, 2)
        hidden = inquisitive(ops.switch_linear(kinds, x, self.weight, self.bias), self.weight)
        attention = ops.segment_softmax(hidden.abs(), lengths=lengths)
        peak = ops.segment_reduce(hidden.abs(), "max", lengths=lengths)
        return ops.segment_reduce(hidden * attention, "sum", lengths=lengths) + peak

    def forward(self, head, *inputs):
        pooled = checkpoint(self.pool, *inputs, use_reentrant=False) if self.checkpointed else self.pool(*inputs)
        branches = [lambda x, layer=layer: layer(inquisitive(x, layer.weight)) for layer in self.heads]
        return ops.switch(head, branches, (pooled,)).abs().float().square().mean()


def batch(head, rows=12, dtype=torch.float32):
    words = torch.randint(5, (rows,))
    kinds = torch.randint(3, (rows,))
    return torch.tensor(head), torch.randn(rows, WIDTH, dtype=dtype), words, kinds, torch.tensor([2, rows - 5, 3])


def loss_and_gradients(loss, model):
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def assert_one_graph(model, function, batches, backend="aot_eager", dynamic=False, **tolerance):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=dynamic)
    for inputs in batches:
        assert_close(*(loss_and_gradients(run(*inputs), model) for run in (compiled, function)), **tolerance)
    assert counter.frame_count == 1


def test_on_inductor():
    model = Model()
    assert_one_graph(model, model, [batch(0), batch(1)], "inductor")


def test_with_dynamic_shapes():
    model = Model()
    assert_one_graph(model, model, [batch(0, rows=12), batch(1, rows=17)], dynamic=True)


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_under_bfloat16_autocast(inside):
    model = Model()
    autocast = torch.autocast("cpu", torch.bfloat16)
    inputs = batch(0)
    with autocast:
        assert model.pool(*inputs[1:]).dtype == torch.bfloat16

    def mixed(*inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=True):
            return model(*inputs)

    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        assert_one_graph(model, mixed if inside else model, [inputs, batch(1)])


def test_with_complex_data():
    model = Model(torch.complex64)
    assert_one_graph(model, model, [batch(head, dtype=torch.complex64) for head in (0, 1)])


def test_with_activation_checkpointing():
    model = Model(checkpointed=True)
    inputs = batch(1)
    assert_one_graph(model, model, [batch(0), inputs])
    plain = copy.deepcopy(model)
    plain.checkpointed = False
    assert_close(*(loss_and_gradients(one(*inputs), one) for one in (model, plain)))


def test_with_the_backward_and_the_update_in_the_graph():
    def step(model, *inputs):
        loss = model(*inputs)
        parameters = list(model.parameters())
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-0.01)
        return loss.detach()

    model = Model()
    counter = CompileCounterWithBackend("aot_eager")
    twin = copy.deepcopy(model)
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        for inputs in (batch(0), batch(1)):
            assert_close(compiled(model, *inputs), step(twin, *inputs))
    assert_close(model.state_dict(), twin.state_dict())
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_trains(strict):
    model = Model()
    file = io.BytesIO()
    rows = torch.export.Dim("rows", min=2)
    shapes = (None, ({0: rows}, {0: rows}, {0: rows}, None))
    torch.export.save(torch.export.export(model, batch(0), dynamic_shapes=shapes, strict=strict), file)
    file.seek(0)
    loaded = torch.export.load(file).module()

    def by_name(module, inputs):
        loss, gradients = loss_and_gradients(module(*inputs), module)
        return loss, dict(zip(dict(module.named_parameters()), gradients, strict=True))

    for inputs in (batch(0), batch(1, rows=17)):
        assert_close(by_name(loaded, inputs), by_name(model, inputs))
