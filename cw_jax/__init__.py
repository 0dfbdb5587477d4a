"""Minimal adversarial examples in JAX: Carlini and Wagner's attacks, and stronger ones."""

import importlib
from typing import TYPE_CHECKING, Any

from cw_jax import attacks, baselines, constraints, models, objectives, search
from cw_jax.attack import Attack
from cw_jax.evaluation.cases import Cases, target_cases
from cw_jax.goal import Goal
from cw_jax.result import Result, Status
from cw_jax.runtime.run import run

if TYPE_CHECKING:
    from cw_jax import plots, zoo

__all__ = [
    "Attack",
    "Cases",
    "Goal",
    "Result",
    "Status",
    "attacks",
    "baselines",
    "constraints",
    "models",
    "objectives",
    "plots",
    "run",
    "search",
    "target_cases",
    "zoo",
]


def __getattr__(name: str) -> Any:
    # These two import matplotlib and NNX, which are slow to load.
    if name in ("plots", "zoo"):
        return importlib.import_module(f"cw_jax.{name}")
    raise AttributeError(f"module 'cw_jax' has no attribute {name!r}")
