"""Exact minima on linear models, for other goals and for tables."""

import itertools

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp, minimize


def least_change(norm, slopes, needs, low, high, weights=1.0):
    """The least ‖weights·δ‖ with slopes @ δ ≥ needs, and δ from low to high."""
    slopes, needs, count = np.atleast_2d(slopes) / weights, np.atleast_1d(needs), len(low)
    low, high = low * weights, high * weights
    if np.all(needs <= 0):
        return 0.0
    size = np.ones((count, 1)) if norm != "l1" else np.eye(count)
    extra = size.shape[1]
    rows = np.block([[np.eye(count), size], [-np.eye(count), size], [slopes, np.zeros((len(needs), extra))]])
    solution = milp(
        np.r_[np.zeros(count), np.ones(extra)],
        constraints=LinearConstraint(rows, np.r_[np.zeros(2 * count), needs]),
        bounds=Bounds(np.r_[low, np.zeros(extra)], np.r_[high, np.full(extra, np.inf)]),
    )
    if not solution.success or norm != "l2":
        return solution.fun if solution.success else np.inf
    rule = {"type": "ineq", "fun": lambda delta: slopes @ delta - needs, "jac": lambda delta: slopes}
    start, box = solution.x[:count], Bounds(low, high)
    best = minimize(lambda d: (d @ d, 2 * d), start, jac=True, bounds=box, constraints=rule, method="SLSQP", tol=1e-12)
    return np.sqrt(best.fun)


def leaving_top_k(norm, model, x, label, k):
    weights, logits = _parts(model, x)
    subsets = map(list, itertools.combinations(np.delete(np.arange(len(logits)), label), k))
    return min(
        least_change(norm, weights[own] - weights[label], logits[label] - logits[own], -x, 1 - x) for own in subsets
    )


def entering_top_k(norm, model, x, target, k):
    weights, logits = _parts(model, x)
    subsets = map(list, itertools.combinations(np.delete(np.arange(len(logits)), target), len(logits) - k))
    return min(
        least_change(norm, weights[target] - weights[own], logits[own] - logits[target], -x, 1 - x) for own in subsets
    )


def reaching_tags(norm, model, x, tags, chosen=slice(None)):
    (weights, logits), signs = _parts(model, x), 2 * tags - 1
    return least_change(norm, (signs[:, None] * weights)[chosen], -(signs * logits)[chosen], -x, 1 - x)


def valid_rows(x, low, high, levels, one_hot):
    """Every setting of the features that have levels. The others stay as they are in x."""
    grouped = [feature for group in one_hot for feature in group]
    alone = [feature for feature in np.flatnonzero(levels) if feature not in grouped]
    choices = [np.linspace(low[at], high[at], levels[at])[:, None] for at in alone] + [np.eye(len(g)) for g in one_hot]
    rows = np.tile(np.float64(x), (np.prod(list(map(len, choices))), 1))
    rows[:, alone + grouped] = [np.concatenate(parts) for parts in itertools.product(*choices)]
    return rows


def on_a_table(norm, slope, need, x, low, high, levels, one_hot, weights):
    """Try every valid setting of the levels, from the nearest, and solve for the continuous features."""
    deltas, reals, order = (
        valid_rows(x, low, high, levels, one_hot) - x,
        levels == 0,
        {"l2": 2, "l1": 1, "linf": np.inf},
    )
    if norm == "l0":
        gains = np.r_[0, np.cumsum(np.sort(np.maximum(slope * (low - x), slope * (high - x))[reals])[::-1])]
        more = np.searchsorted(gains, need - deltas @ slope, side="right")
        return np.where(more < len(gains), more + np.count_nonzero(deltas.round(6), axis=1), np.inf).min()
    costs, best, most = np.linalg.norm(weights * deltas, order[norm], axis=1), np.inf, -np.inf
    for row in np.lexsort((-deltas @ slope, costs.round(9))):
        if costs[row] < best and (gain := deltas[row] @ slope) > most:
            most = gain
            rest = least_change(norm, slope[reals], need - gain, (low - x)[reals], (high - x)[reals], weights[reals])
            best = min(best, np.linalg.norm([costs[row], rest], order[norm]))
    return best


def assert_near_minima(distance, minima, mean_excess=0.03):
    ratio = np.asarray(distance, np.float64) / minima
    assert np.all(np.isfinite(minima)) and np.all(ratio >= 1 - 1e-5), f"below the true minimum: {ratio}"
    assert ratio.mean() <= 1 + mean_excess, f"too far above the minima: {ratio}"


def _parts(model, x):
    weights, bias = (np.asarray(part, np.float64) for part in model.args)
    return weights.T, x @ weights + bias
