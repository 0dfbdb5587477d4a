import itertools
import os

import pytest

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("tests.known")


@pytest.fixture(scope="session")
def mnist():
    import cw_jax as cw

    return cw.zoo.load("mnist")


@pytest.fixture(autouse=True)
def release_compiled_programs(counter=itertools.count(1)):  # noqa: B008
    """Each program holds hundreds of memory mappings, and Linux allows a process only 65,530."""
    yield
    if next(counter) % 40 == 0:
        import jax

        jax.clear_caches()
