import os

import pytest

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("tests.known")


@pytest.fixture(scope="session")
def mnist():
    import cw_jax as cw

    return cw.zoo.load("mnist")
