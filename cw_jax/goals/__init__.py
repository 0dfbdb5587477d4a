"""What counts as fooling the model. Give one to any call as `goal`, or give a function of your own."""

from collections.abc import Callable

import jax

from cw_jax.goals.classes import Goal
from cw_jax.goals.margin import Margin
from cw_jax.goals.places import multilabel, segmentation
from cw_jax.goals.ranks import top_k

__all__ = ["Goal", "multilabel", "segmentation", "top_k"]

GoalLike = Goal | Callable[[jax.Array, jax.Array], jax.Array]


def resolve(goal: GoalLike | None, targeted: bool) -> Goal:
    """The goal that a user's argument stands for, with no label or confidence yet."""
    if goal in (multilabel, segmentation, top_k):
        raise TypeError(f"goal must be built first, as in cw.goals.{goal.__name__}(...).")  # type: ignore[union-attr]
    if goal is None or isinstance(goal, Goal):
        return (goal or Goal(None, None, targeted)).replace(label=None, confidence=None, targeted=targeted)
    if not callable(goal):
        raise TypeError(f"goal must be one of cw.goals, or a function of an output and its label; got {goal!r}.")
    return Margin.of(goal, targeted)
