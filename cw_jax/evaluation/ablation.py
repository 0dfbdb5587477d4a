"""`cw.ablate`: an attack at every combination of some settings."""

import dataclasses
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
from tqdm.auto import tqdm

from cw_jax import attacks, constraints
from cw_jax.core.record import captured, describe
from cw_jax.core.result import Result, Status
from cw_jax.evaluation.cases import CASES, target_cases
from cw_jax.evaluation.table import Table
from cw_jax.execution.attack import Attack, Options
from cw_jax.execution.checkpoint import Shared
from cw_jax.execution.run import run
from cw_jax.models.classifier import Model

RUN_SETTINGS = (*Options.__annotations__, "chunk_size")
OPTIMIZER_WORDS = ("scale_by", "trace", "clip", "add_", "step_size")  # Enough to tell most apart.
MOST_SETTINGS = 10_000


@dataclasses.dataclass(frozen=True, repr=False)
class Ablation:
    """`table` has a row for each setting, case and input, and `summary` one for each setting and case."""

    table: Table
    summary: Table

    def to_csv(self, path: Any = None) -> str:
        return self.table.to_csv(path)

    def to_pandas(self) -> Any:
        return self.table.to_pandas()

    def __repr__(self) -> str:
        return repr(self.summary)

    def _repr_html_(self) -> str:
        return self.summary._repr_html_()


def ablate(
    model: Model,
    x: Any,
    labels: Any = None,
    *,
    attack: Callable[..., Attack] = attacks.l2,
    cases: bool = False,
    checkpoint: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Ablation:
    """Run an attack at every combination of the settings given as a list, an array, or a dict from name to value.

    Settings that differ only in their numbers share one compiled program.

    Args:
        model: As for an attack.
        x: A batch of inputs.
        labels: Their classes.
        attack: The function that builds the attack.
        cases: Try every target, and report the best, average and worst case. Otherwise the one case is "untargeted",
            or "targeted" if `targets` are given.
        checkpoint: A folder that keeps finished work. The grid may grow between calls.
        progress: Whether to show a progress bar.
        **settings: For `attack`, such as objective, constraint, optimizer, search and steps, or for `cw.run`, such as
            confidence and levels. Lists given for `targets`, `bounds` and `mask` are values; vary those with a dict.
    """
    if isinstance(attack, Attack) or not callable(attack):
        raise TypeError(f"attack must be a function that builds an attack, such as cw.attacks.l2; got {attack!r}.")
    axes = {name: choices for name, value in settings.items() if (choices := _choices(name, value)) is not None}
    if (count := math.prod(map(len, axes.values()))) > MOST_SETTINGS:
        raise ValueError(f"The grid has {count:,} settings, and the limit is {MOST_SETTINGS:,}.")
    # Building every attack first finds a bad setting before hours have been spent on the others.
    grid = []
    for names in itertools.product(*axes.values()):
        cell = dict(zip(axes, names, strict=True))
        chosen = settings | {axis: axes[axis][name] for axis, name in cell.items()}
        built = attack(**{name: value for name, value in chosen.items() if name not in RUN_SETTINGS})
        grid.append((cell, built, {name: value for name, value in chosen.items() if name in RUN_SETTINGS}))

    def attacked(built: Attack, options: dict[str, Any]) -> dict[str, Result]:
        options |= {"progress": False, "checkpoint": Shared.of(checkpoint)}
        if cases:
            found = target_cases(built, model, x, labels, **options)
            return {case: getattr(found, case) for case in CASES}
        result = run(built, model, x, labels, **options)
        return {"targeted" if result.targeted else "untargeted": result}

    rows, summary = [], []
    try:
        for cell, built, options in tqdm(grid, desc="ablation", unit="setting", disable=not progress):
            for case, result in attacked(built, options).items():
                rows += [{**cell, "case": case, **row} for row in _rows(result)]
                summary.append({**cell, "case": case, **summarise(result)})
    except KeyboardInterrupt:
        interrupt = KeyboardInterrupt("The settings that had finished are in this error's .result.")
        vars(interrupt).update(result=Ablation(Table(rows), Table(summary)))
        raise interrupt from None
    return Ablation(Table(rows), Table(summary))


def summarise(result: Result, rows: Any = slice(None)) -> dict[str, Any]:
    """The success rate, and the mean distance of the successes with its standard error.

    As in the paper, an input that already meets its goal is a success at distance 0.
    """
    result = jax.tree.map(lambda leaf: leaf[rows], result)
    found = np.asarray(result.distance, float)[result.success]
    return {
        "inputs": len(result.success),
        "success": float(np.mean(result.success)),
        "already": int(np.sum(result.status == Status.ALREADY)),
        "distance": float(found.mean()) if len(found) else math.nan,
        "error": float(found.std(ddof=1) / math.sqrt(len(found))) if len(found) > 1 else math.nan,
        "passes_used": round(float(np.mean(result.passes))),
    }


def _rows(result: Result) -> Iterator[dict[str, Any]]:
    columns = {name: getattr(result, name).tolist() for name in ("label", "success", "distance", "margin")}
    columns["passes_used"] = result.passes.tolist()
    for row, status in enumerate(result.status):
        yield {"input": row, "status": Status(status).name, **{name: values[row] for name, values in columns.items()}}


def _choices(name: str, value: Any) -> dict[Any, Any] | None:
    """An axis of the grid, by the name that each value has in the table. None for a setting that stays fixed."""
    # Constraints and optimizers are named tuples.
    listed = type(value) in (list, tuple, range) or (isinstance(value, np.ndarray | jax.Array) and value.ndim == 1)
    listed &= name not in ("targets", "bounds", "mask", "key")
    if not listed and not isinstance(value, Mapping):
        return None
    if len(value) == 0:
        raise ValueError(f"{name} has no values to try.")
    if isinstance(value, Mapping):
        return dict(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    names = list(map(_name, value))
    unique = (f"{title} ({index + 1})" if names.count(title) > 1 else title for index, title in enumerate(names))
    return dict(zip(unique, value, strict=True))


def _name(value: Any) -> Any:
    if value is None or isinstance(value, str | numbers.Number):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, constraints.Constraint):
        return next((name for name, known in vars(constraints).items() if known is value), describe(value))
    if isinstance(value, optax.GradientTransformation):
        return ", ".join(word for word in captured(value.update) if word.startswith(OPTIMIZER_WORDS))
    return value.__name__ if inspect.isfunction(value) else describe(value)
