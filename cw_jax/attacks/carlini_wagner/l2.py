"""Carlini and Wagner's L2 attack (section VI-A): minimise ‖δ‖₂² + c·f(x + δ), and search for c."""

import optax

from cw_jax import constraints, norms, objectives
from cw_jax.attacks.carlini_wagner.attack import PaperAttack
from cw_jax.attacks.carlini_wagner.plan import Plan
from cw_jax.execution.attack import Attack
from cw_jax.search import Search, bisection


def l2(
    *,
    norm: str | norms.Norm = "l2",
    objective: objectives.Objective = objectives.f6,
    constraint: constraints.Constraint = constraints.projected,
    optimizer: optax.GradientTransformation | None = None,
    search: Search = bisection(),
    steps: int = 200,
    restarts: int = 1,
    warm_start: bool = True,
    early_stop: str | None = "converged",
) -> Attack:
    """The paper's L2 attack, with defaults that need no tuning at any input or logit scale.

    Args:
        norm: A `cw.Norm` of your own, or "l1". Its `penalty` takes the place of ‖δ‖₂².
        objective: `f(logits, goal)`, one of `cw.objectives` or your own.
        constraint: One of `cw.constraints`, or your own.
        optimizer: Any optax transformation. The default is annealed Adam, with steps sized to each input's distance.
        search: How c is chosen; see `cw.search`.
        steps: The most steps in one round.
        restarts: Descents run side by side. All but the first start each round at a random point of the ball whose
            radius is the best distance so far.
        warm_start: Start each round from the best example so far, not from the input.
        early_stop: At each tenth of a round, end it if the loss has "converged" (moved by under 0.01%), if it has
            "stalled" (not fallen by 0.01%, the authors' rule), or never (None).

    Returns:
        The attack.

    Example:
        >>> round(float(cw.attacks.l2()(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 2)
        0.28
    """
    if (norm := norms.resolve(norm)).name in ("linf", "l0"):
        raise ValueError(f"Gradient descent cannot minimise {norm.name} itself. Use cw.attacks.{norm.name}().")
    return PaperAttack(
        norm, Plan(), search, steps, objective, constraint, optimizer, restarts, warm_start, early_stop
    ).checked()


def l2_authors(steps: int = 1000) -> Attack:
    """The schedule of the authors' code: nine cold starts of Adam at 0.01 under tanh, bisecting c from 0.001.

    Their early stop is applied to each input's own loss, not to the batch's sum.

    Args:
        steps: In each round. Their demo runs 1,000, and their class defaults to 10,000.

    Returns:
        The attack.

    Example:
        >>> cw.attacks.l2_authors(steps=10_000).steps
        10000
    """
    return l2(
        constraint=constraints.tanh_within(0.999999),
        optimizer=optax.adam(1e-2),
        search=bisection(9, first=1e-3, factor=10.0, geometric=False),
        steps=steps,
        warm_start=False,
        early_stop="stalled",
    )
