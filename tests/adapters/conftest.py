import pytest

import ops


@pytest.fixture
def without_kernels():
    """They have tests of their own, and the portable back end has nothing to compile."""
    with ops.use_backend("portable"):
        yield
