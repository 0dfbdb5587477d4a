"""`cw.ablate`: an attack at every combination of some settings."""

import dataclasses
import inspect
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from cw_jax import attacks, constraints, norms
from cw_jax.core.arithmetic import take
from cw_jax.core.record import captured, describe
from cw_jax.core.result import Result, Status
from cw_jax.evaluation.cases import CASES, target_cases
from cw_jax.evaluation.table import Table
from cw_jax.execution.attack import Attack, Options
from cw_jax.execution.checkpoint import Shared
from cw_jax.execution.run import run
from cw_jax.files.arrays import as_arrays
from cw_jax.files.dataset import Data
from cw_jax.goals import Goal
from cw_jax.models.batch import Model

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Builder = Callable[..., Attack] | Attack

RUN_SETTINGS = (*Options.__annotations__, "chunk_size")
OPTIMIZER_WORDS = ("scale_by", "trace", "clip", "add_", "step_size")  # Enough to tell most apart.
NEVER_AXES = ("targets", "bounds", "mask", "key", "one_hot", "weights", "start")  # Unless given as a dict.
MOST_SETTINGS = 10_000


@dataclasses.dataclass(frozen=True, repr=False)
class Ablation:
    """`table` has a row for each setting, case and input, and `summary` one for each setting and case."""

    table: Table
    summary: Table
    histories: dict[str, Result] = dataclasses.field(default_factory=dict)  # Without their examples.

    def plot_history(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw each setting's distances against the passes spent. It needs `history=True`.

        Args:
            ax: Matplotlib axes to draw in.

        Returns:
            A matplotlib figure, as from `cw.plots.history`.
        """
        from cw_jax import plots

        if not self.histories:
            raise ValueError("This ablation has no history. Run it with history=True.")
        return plots.history(self.histories, ax=ax)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The full table as CSV.

        Args:
            path: A file to write the text to, if any.

        Returns:
            The text.
        """
        return self.table.to_csv(path)

    def to_pandas(self) -> "pandas.DataFrame":
        """The full table, for pandas.

        Returns:
            A DataFrame.
        """
        return self.table.to_pandas()

    def __repr__(self) -> str:
        return repr(self.summary)

    def _repr_html_(self) -> str:
        return self.summary._repr_html_()


def ablate(
    model: Model,
    x: Data,
    labels: ArrayLike | None = None,
    *,
    attack: Builder | Sequence[Builder] | Mapping[str, Builder] = attacks.l2,
    cases: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Ablation:
    """Run an attack at every combination of the settings given as a list, an array, or a dict from name to value.

    Settings that differ only in their numbers share one compiled program.

    Args:
        model: As for an attack.
        x: A batch of inputs, or data that brings its labels, as for `cw.run`.
        labels: Their classes.
        attack: An attack, or the function or class that builds one; or several, as one more axis. Each builder gets
            the settings that it takes.
        cases: Try every target, and report the best, average and worst case. Otherwise the one case is "untargeted",
            or "targeted" if `targets` are given.
        checkpoint: A folder that keeps finished work. The grid may grow between calls.
        progress: Whether to show a progress bar.
        **settings: For `attack`, such as objective, constraint, optimizer, search and steps, or for `cw.run`, such as
            confidence and levels. Lists given for `targets`, `bounds`, `mask`, `one_hot`, `weights` and `start` are
            values, as are `levels` that hold a 0 or a repeat; vary those with a dict. `context` never varies.

    Returns:
        A table of every input, and a summary, for each combination.

    Example:
        >>> both = {"ours": cw.attacks.minimal("l2", passes=100), "paper": cw.attacks.l2()}
        >>> grid = cw.ablate(lambda x: 2 * x, np.float32([[0.7, 0.3]]), attack=both, confidence=[0, 0.3])
        >>> grid.summary.where(attack="paper")["distance"].round(2)
        array([0.28, 0.39])
    """
    fixed = {name: value for name, value in settings.items() if not isinstance(value, Mapping)}
    (x, labels, *_), fixed = as_arrays(model, x, labels, fixed)
    settings = {"attack": attack} | settings | {name: value for name, value in fixed.items() if name not in settings}
    axes = {name: choices for name, value in settings.items() if (choices := _choices(name, value)) is not None}
    if (count := math.prod(map(len, axes.values()))) > MOST_SETTINGS:
        raise ValueError(f"The grid has {count:,} settings, and the limit is {MOST_SETTINGS:,}.")
    # Building every attack first finds a bad setting before hours have been spent on the others.
    grid, seen, builders = [], set(), list(axes.get("attack", {None: attack}).values())
    if (
        unused := set(settings)
        - {"attack", *RUN_SETTINGS}
        - {name for one in builders for name in _taken(one, settings)}
    ):
        raise TypeError(
            f"No attack here takes the setting {min(unused)!r}. An attack that is built already takes none."
        )
    for names in itertools.product(*axes.values()):
        cell = dict(zip(axes, names, strict=True))
        chosen = settings | {axis: axes[axis][name] for axis, name in cell.items()}
        builder, taken = chosen["attack"], _taken(chosen["attack"], settings)
        # An attack runs once along an axis that is not its own, and has no value in that column.
        cell = {axis: name if axis in ("attack", *RUN_SETTINGS, *taken) else None for axis, name in cell.items()}
        if (key := tuple(cell.values())) not in seen:
            seen.add(key)
            built = builder if isinstance(builder, Attack) else builder(**{name: chosen[name] for name in taken})
            grid.append((cell, built, {name: value for name, value in chosen.items() if name in RUN_SETTINGS}))

    def attacked(built: Attack, options: dict[str, Any]) -> dict[str, Result]:
        options |= {"progress": False, "checkpoint": Shared.of(checkpoint)}
        if cases:
            found = target_cases(built, model, x, labels, **options)
            return {case: getattr(found, case) for case in CASES}
        result = run(built, model, x, labels, **options)
        return {"targeted" if result.targeted else "untargeted": result}

    rows, summary, histories = [], [], {}
    try:
        for cell, built, options in tqdm(grid, desc="ablation", unit="setting", disable=not progress):
            for case, result in attacked(built, options).items():
                rows += [{**cell, "case": case, **row} for row in _rows(result)]
                summary.append({**cell, "case": case, **summarise(result)})
                if result.history is not None:
                    title = ", ".join([*(f"{axis}={name}" for axis, name in cell.items()), *[case] * cases])
                    histories[title] = result.replace(x=None, record=None)
    except KeyboardInterrupt:
        interrupt = KeyboardInterrupt("The settings that had finished are in this error's .result.")
        vars(interrupt).update(result=Ablation(Table(rows), Table(summary), histories))
        raise interrupt from None
    return Ablation(Table(rows), Table(summary), histories)


def _taken(builder: Builder, settings: Mapping[str, object]) -> list[str]:
    """The settings that go to this builder."""
    if isinstance(builder, Attack):
        return []
    if not callable(builder):
        raise TypeError(
            f"attack must be an attack or a function that builds one, such as cw.attacks.l2; got {builder!r}."
        )
    parameters = inspect.signature(builder).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [name for name in settings if name not in ("attack", *RUN_SETTINGS) and (takes_any or name in parameters)]


def summarise(result: Result, rows: np.ndarray | slice = slice(None)) -> dict[str, Any]:
    """The success rate, and the mean distance of the successes with its standard error.

    As in the paper, an input that already meets its goal is a success at distance 0.
    """
    result = take(result, rows)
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
    columns = {"label": result.label.tolist()} if np.ndim(result.label) == 1 else {}
    columns |= {name: getattr(result, name).tolist() for name in ("success", "distance", "margin")}
    columns["passes_used"] = result.passes.tolist()
    for row, status in enumerate(result.status):
        yield {"input": row, "status": Status(status).name, **{name: values[row] for name, values in columns.items()}}


def _choices(name: str, value: Any) -> dict[Any, Any] | None:
    """An axis of the grid, by the name that each value has in the table. None for a setting that stays fixed."""
    if name == "context":  # It may be a dict itself.
        return None
    # Constraints and optimizers are named tuples.
    listed = type(value) in (list, tuple, range) or (isinstance(value, np.ndarray | jax.Array) and value.ndim == 1)
    listed &= name not in NEVER_AXES
    if listed and name == "levels" and None not in list(value):
        listed = np.ndim(value) > 1 or len(np.unique(value)) == np.count_nonzero(value) == len(value)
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
    if isinstance(value, norms.Norm) and norms.is_built_in(value):
        return value.name
    if isinstance(value, Goal):
        return str(value)
    if isinstance(value, constraints.Constraint):
        return next((name for name, known in vars(constraints).items() if known is value), describe(value))
    if isinstance(value, optax.GradientTransformation):
        return ", ".join(word for word in captured(value.update) if word.startswith(OPTIMIZER_WORDS))
    return value.__name__ if inspect.isfunction(value) or inspect.isclass(value) else describe(value)
