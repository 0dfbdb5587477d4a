"""`cw.transfer`: whether examples crafted on one model fool another (the paper's section VIII-D)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cw_jax import attacks
from cw_jax.evaluation.ablation import summarise
from cw_jax.evaluation.study import Study
from cw_jax.evaluation.table import Table
from cw_jax.execution.attack import Attack
from cw_jax.files.arrays import as_arrays
from cw_jax.files.dataset import Data
from cw_jax.models.batch import Model


def transfer(
    source: Model,
    receivers: Model | Mapping[str, Model],
    x: Data,
    labels: ArrayLike | None = None,
    *,
    confidences: Sequence[float] = (0, 10, 20, 30, 40),
    attack: Attack | None = None,
    targets: ArrayLike | None = None,
    **settings: Any,
) -> Table:
    """Craft targeted examples on `source` at each confidence κ, and try them on one receiver or a dict of them.

    The table has a row for each κ and receiver. `untargeted` is the share of inputs that the receiver then gets wrong,
    and `targeted` the share that it puts in the target class. Both are over the `inputs` that it got right before, and
    an input with no example counts against them. `crafted`, `distance` and `error` describe the attack on the source.

    Args:
        source: The model to attack.
        receivers: The models to try the examples on.
        x: A batch of inputs.
        labels: Their true classes.
        confidences: The logit margins to reach on the source.
        attack: By default, `cw.attacks.l2()`.
        targets: By default, a random wrong class for each input.
        **settings: For `cw.run`.

    Returns:
        The table.

    Example:
        >>> def stricter(x):
        ...     return 2 * x + np.float32([0.5, 0])
        >>> cw.transfer(lambda x: 2 * x, stricter, np.float32([[0.7, 0.3]]), [0], confidences=[0, 1])["targeted"]
        array([0., 1.])
    """
    (x, labels, *_), settings = as_arrays(source, x, labels, settings)
    if labels is None or "confidence" in settings:
        raise TypeError("transfer takes the true labels, and a list of confidences in place of confidence.")
    attack = attacks.l2() if attack is None else attack
    study = Study.of(attack, source, x, labels, settings)
    if settings.get("goal") is not None:
        raise ValueError("transfer counts the receivers' classes, so it takes no goal.")
    own, classes = study.inputs.label, study.setting.model.classes
    named = receivers if isinstance(receivers, Mapping) else {"receiver": receivers}
    judges = {name: Study.of(attack, model, x, labels, settings) for name, model in named.items()}
    for name, judge in judges.items():
        if judge.setting.model.classes != classes:
            raise ValueError(f"The source has {classes} classes, but {name!r} has {judge.setting.model.classes}.")
    correct = {name: judge.answers().correct >= 0.5 for name, judge in judges.items()}
    if targets is None:
        targets = (own + study.random().integers(1, classes, len(own))) % classes

    rows = []
    for confidence in confidences:
        result = study.attack(attack, targets=targets, confidence=confidence)
        crafting = summarise(result)
        for name, judge in judges.items():
            (predicted, refused, _), counted = judge.answers(result.x), correct[name]
            fooled = result.success & (predicted != own) & ~refused
            rows.append(
                {
                    "confidence": confidence,
                    "receiver": name,
                    "inputs": int(counted.sum()),
                    "untargeted": _share(fooled, counted),
                    "targeted": _share(fooled & (predicted == result.label), counted),
                    "crafted": crafting["success"],
                    "distance": crafting["distance"],
                    "error": crafting["error"],
                }
            )
    return Table(rows)


def _share(hits: np.ndarray, counted: np.ndarray) -> float:
    return float(hits[counted].mean()) if counted.any() else np.nan
