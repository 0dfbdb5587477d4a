"""Budgets as users give them, and as tables show them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from cw_jax.core.arguments import require_budget
from cw_jax.core.threat import BRIGHTEST
from cw_jax.norms import BUDGET_SLACK, Norm, resolve

Budgets = Mapping[str | Norm, ArrayLike]


def by_name(budgets: Budgets | None) -> dict[str, list[float]]:
    """Each norm's budgets, from the smallest."""
    if budgets is not None and not isinstance(budgets, Mapping):
        raise TypeError(
            f'budgets must name their norms, as in {{"linf": 8 / 255, "l2": [0.25, 0.5]}}; got {budgets!r}.'
        )
    named = {resolve(norm).name: np.ravel(given).tolist() for norm, given in (budgets or {}).items()}
    if not all(named.values()):
        raise ValueError("Each norm in budgets needs at least one budget.")
    return {name: distinct(list(map(require_budget, given))) for name, given in named.items()}


def distinct(budgets: list[float]) -> list[float]:
    ordered = sorted(budgets)
    return [budget for place, budget in enumerate(ordered) if not is_among(budget, ordered[:place])]


def is_among(budget: float, budgets: list[float]) -> bool:
    return bool(np.isclose(budget, budgets, rtol=BUDGET_SLACK, atol=0).any())


def round_budgets(largest: float, *, whole: bool, eight_bit: bool) -> list[float]:
    """A few round ones, from 0 to `largest` or just beyond."""
    from matplotlib.ticker import MaxNLocator

    scale = BRIGHTEST if eight_bit else 1
    steps = [1, 2, 4, 8, 10] if eight_bit else [1, 2, 5, 10]
    ticks = MaxNLocator(6, steps=steps, integer=whole or eight_bit).tick_values(0, largest * scale)
    return [float(f"{tick:.6g}") / scale for tick in ticks if tick >= 0]


def as_text(budget: float) -> str:
    """Such as 0.3, or 8/255 where that is what the decimals stand for."""
    levels = round(budget * BRIGHTEST) if budget < 1 else 0
    return f"{levels}/{BRIGHTEST}" if levels % 51 and is_among(budget, [levels / BRIGHTEST]) else f"{budget:g}"
