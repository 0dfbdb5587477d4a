import gc
import os
from pathlib import Path

import jax
import pytest

import cw_jax as cw
from cw_jax.execution import programs

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KERAS_BACKEND", "jax")
# The tests compile thousands of programs and run each for milliseconds. XLA's older code generators for the CPU
# take a third of the time to do so, and every core has a worker already. With XLA_FLAGS="", the defaults hold.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin.
# The hub's HTTP client overflows on a timeout of more than 24 days.
for name in {"HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"} & os.environ.keys():
    os.environ[name] = str(min(int(os.environ[name]), 24 * 3600))
gc.set_threshold(100_000)  # Tracing makes millions of objects.
pytest.register_assert_rewrite("tests.known")


@pytest.fixture(scope="session")
def mnist():
    return cw.zoo.load("mnist")


@pytest.fixture(scope="session", autouse=True)
def compile_little(tmp_path_factory, worker_id):
    """Workers and their subprocesses share programs. So do runs that are given one JAX_COMPILATION_CACHE_DIR."""
    run = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR") or run / "programs")
    os.environ["CW_JAX_CACHE_DIR"] = str(folder / "cw_jax")
    for name, value in {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_runtest_setup(item):
    """Without XLA's optimisations, programs compile sooner and run slower. Tests marked `optimised` keep them."""
    is_disabled = item.get_closest_marker("optimised") is None
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_disabled)
    if jax.config.values["jax_disable_most_optimizations"] != is_disabled:
        jax.config.update("jax_disable_most_optimizations", is_disabled)
        programs.forget()
