import os

import jax
import pytest

import cw_jax as cw

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KERAS_BACKEND", "jax")
# The tests compile hundreds of programs and run each for milliseconds. XLA's older code generators for
# the CPU take a third of the time to do so. With XLA_FLAGS="", the tests use the default ones.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true")
# Some tests patch the package, which its cache of programs cannot see.
os.environ.setdefault("CW_JAX_CACHE_MB", "0")
# The hub's HTTP client overflows on a timeout of more than 24 days.
for name in {"HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"} & os.environ.keys():
    os.environ[name] = str(min(int(os.environ[name]), 24 * 3600))
jax.config.update("jax_disable_most_optimizations", True)
pytest.register_assert_rewrite("tests.known")


@pytest.fixture(scope="session")
def mnist():
    return cw.zoo.load("mnist")


@pytest.fixture(scope="session", autouse=True)
def share_compiled_programs(tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    jax.config.update(
        "jax_compilation_cache_dir", str((folder if worker_id == "master" else folder.parent) / "programs")
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
