"""Minimal adversarial examples in JAX: Carlini and Wagner's attacks, and stronger ones."""

import importlib
from typing import TYPE_CHECKING, Any

from cw_jax import attacks, baselines, constraints, goals, models, norms, objectives, search
from cw_jax.core.history import History
from cw_jax.core.method import Method
from cw_jax.core.problem import Probe, Problem
from cw_jax.core.record import VERSION as __version__
from cw_jax.core.result import Result, Status
from cw_jax.evaluation.cases import Cases, target_cases
from cw_jax.evaluation.load import load
from cw_jax.execution.attack import Attack
from cw_jax.execution.run import run
from cw_jax.execution.stepper import Stepper
from cw_jax.files.results import save
from cw_jax.goals import Goal
from cw_jax.norms import Norm

if TYPE_CHECKING:
    from cw_jax import plots, zoo
    from cw_jax.evaluation.ablation import Ablation, ablate
    from cw_jax.evaluation.comparison import Comparison, compare
    from cw_jax.evaluation.evaluate import evaluate
    from cw_jax.evaluation.evaluation import Evaluation
    from cw_jax.evaluation.table import Table
    from cw_jax.evaluation.transfer import transfer
    from cw_jax.files.data import load_data
    from cw_jax.files.models import load_model
    from cw_jax.files.png import save_images

# These need matplotlib, Pillow, tabulate or NNX, which are slow to import.
_ON_FIRST_USE = {
    "Ablation": "evaluation.ablation",
    "Table": "evaluation.table",
    "ablate": "evaluation.ablation",
    "transfer": "evaluation.transfer",
    "Comparison": "evaluation.comparison",
    "compare": "evaluation.comparison",
    "Evaluation": "evaluation.evaluation",
    "evaluate": "evaluation.evaluate",
    "load_data": "files.data",
    "load_model": "files.models",
    "plots": "plots",
    "save_images": "files.png",
    "zoo": "zoo",
}

__all__ = [
    "Ablation", "Attack", "Cases", "Comparison", "Evaluation", "Goal", "History", "Method", "Norm", "Probe", "Problem",
    "Result", "Status", "Stepper", "Table", "__version__", "ablate", "attacks", "baselines", "compare", "constraints",
    "evaluate", "goals", "load", "load_data", "load_model", "models", "norms", "objectives", "plots", "run", "save",
    "save_images", "search", "target_cases", "transfer", "zoo",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'cw_jax' has no attribute {name!r}")
    module = importlib.import_module(f"cw_jax.{_ON_FIRST_USE[name]}")
    return module if _ON_FIRST_USE[name] == name else getattr(module, name)
