"""Fixtures for the whole suite. Without a GPU, Triton kernels run in the interpreter."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000)  # Tracing makes objects by the million, and a full collection walks all of torch's.

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.
for name in ("FANOUT_BACKEND", "FANOUT_RECORD"):
    os.environ.pop(name, None)
os.environ["FANOUT_TUNE"] = "off"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import ops  # noqa: E402
from autotune import code_store  # noqa: E402
from autotune.settings import outdate_launchers  # noqa: E402
from tests.support import audit, compiled  # noqa: E402
from tests.support.poison import poisoned_memory  # noqa: E402
from tests.support.pyg import sorting_pays  # noqa: E402
from tests.support.shards import pytest_addoption, pytest_configure  # noqa: E402, F401

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compiled_code(pytestconfig, tmp_path_factory):
    """The folder in which all tests, the processes that they start and later runs find the CPU kernels."""
    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir("code") if cache else tmp_path_factory.mktemp("code")
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def cache_folders(tmp_path_factory):
    """Apart from pytest's own, which it lists in full to number each new one."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def isolated(cache_folders, monkeypatch, compiled_code):
    """No test sees another's random state or tuned configs, or those of whoever runs the suite."""
    torch.manual_seed(0)
    folder = Path(tempfile.mkdtemp(dir=cache_folders))
    (folder / code_store.FOLDER).symlink_to(compiled_code)
    monkeypatch.setenv("FANOUT_CACHE_DIR", str(folder))


@pytest.fixture(params=["portable", "cpu", pytest.param("triton", marks=[pytest.mark.gpu] * HAS_GPU)])
def backend(request):
    """Runs a test on each back end. In the interpreter, an access out of bounds fails it."""
    on_gpu = HAS_GPU and request.param == "triton"
    with ops.use_backend(request.param), poisoned_memory(on_gpu), audit.watch(keep=False):
        yield request.param


@pytest.fixture
def device(backend):
    """Where the tensors for `backend` belong."""
    return torch.device("cuda" if HAS_GPU and backend == "triton" else "cpu")


@pytest.fixture
def launches():
    """Forces the Triton back end in the interpreter, and lists each launch with its memory accesses."""
    if HAS_GPU:
        pytest.skip("the memory audit needs Triton's interpreter; hide the GPU with CUDA_VISIBLE_DEVICES=")
    with ops.use_backend("triton"), audit.watch() as seen:
        yield seen


@pytest.fixture(params=["ptx", *[pytest.param("gpu", marks=pytest.mark.gpu)] * HAS_GPU])
def run_compiled(request):
    """`run(check, *args)` calls `check(device, *args)` with compiled kernels: in the PTX executor, and on any GPU."""
    return compiled.run_on_gpu if request.param == "gpu" else compiled.run_in_executor


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def seven_threads(monkeypatch):
    """Forces the CPU back end, and cuts every kernel's work into seven chunks, however small."""
    from ops._cpu import threads

    monkeypatch.setattr(threads, "team", lambda moved_bytes: 7)
    outdate_launchers()  # One that was bound for small sizes would not ask.
    with ops.use_backend("cpu"), poisoned_memory():
        yield


@pytest.fixture
def pyg_at_any_size():
    with sorting_pays(True):
        yield


@pytest.fixture
def without_kernels():
    """They have tests of their own, and the portable back end has nothing to compile."""
    with ops.use_backend("portable"):
        yield
