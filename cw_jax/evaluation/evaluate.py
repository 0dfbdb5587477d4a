"""`cw.evaluate`: how robust a model is, and whether to believe the answer."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cw_jax.attacks import minimal, within
from cw_jax.attacks.within.settings import DEFAULT_PASSES
from cw_jax.core.record import describe
from cw_jax.core.result import Result
from cw_jax.evaluation import naming
from cw_jax.evaluation.budgets import Budgets, by_name
from cw_jax.evaluation.challenge import Challenge
from cw_jax.evaluation.diagnostics import Check, model_checks, require_units, trouble_checks
from cw_jax.evaluation.evaluation import Evaluation
from cw_jax.evaluation.starts import starts_for
from cw_jax.evaluation.study import Study, merged
from cw_jax.execution.attack import Attack
from cw_jax.files.arrays import as_arrays
from cw_jax.files.blocks import rows_of
from cw_jax.files.dataset import Data, feature_names_of, require_room
from cw_jax.goals.places import Multilabel
from cw_jax.models.batch import Model
from cw_jax.models.black_box import with_class_count
from cw_jax.norms import Norm, resolve

USUAL_NORMS = ("l2", "linf")
CURVE_STEPS, BLACK_BOX_STEPS = 500, 5000


def evaluate(
    model: Model,
    x: Data,
    labels: ArrayLike | None = None,
    norms: str | Norm | Sequence[str | Norm] | None = None,
    *,
    budgets: Budgets | None = None,
    passes: int | None = None,
    attacks: Sequence[Attack] = (),
    surrogate: Model | None = None,
    class_names: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    model_name: str | None = None,
    data_name: str | None = None,
    feature_names: Sequence[str] | None = None,
    start: Any = None,
    history: bool = False,
    **settings: Any,
) -> Evaluation:
    """Measure the accuracy under attack, keep the examples, and check for signs of a misleading answer.

    Args:
        model: As for an attack.
        x: A batch of inputs, or data that brings its labels, as for `cw.run`.
        labels: Their true classes, or whatever the `goal` takes.
        norms: Those in which to find each input's least distance, and so the accuracy at every budget: any of "l2",
            "linf", "l1", "l0" and your own `cw.Norm`. With no `budgets` either, they are "l2" and "linf".
        budgets: For each norm, one budget or several, such as `{"linf": 8 / 255}`. `cw.attacks.within` decides them.
        passes: The most for one input, in each norm and at each budget. By default 500 for `norms` and 2,000 for
            `budgets`, or 5,000 for a black box, times the draws of a random model.
        attacks: Further attacks, whose norms are evaluated too.
        surrogate: An undefended model for the same task. Examples that transfer from it should not beat the attack.
        class_names: For the report, in the order of the model's outputs.
        names: For the report, one for each input.
        model_name: For the report. The default is the name of the model's class or function.
        data_name: For the report. The default is the inputs' type and shape.
        feature_names: For the report, one for each column of a table. A DataFrame or CSV file brings its own.
        start: Examples to go on from: an earlier evaluation of these inputs, a `Result`, an array shaped like `x`, or
            the path of any of these.
        history: Whether to record, and show in the report, how each norm's first attack progressed.
        **settings: For `cw.run`, such as bounds, levels, mask, goal, context, checkpoint and progress.

    Returns:
        The figures, the examples and any warnings.

    Example:
        >>> x = np.float32([[0.7, 0.3], [0.1, 0.9]])
        >>> evaluation = cw.evaluate(lambda x: 2 * x, x, [0, 1], norms="l2", passes=100)
        >>> evaluation.clean_accuracy, evaluation.robust_accuracy("l2", 0.4).value
        (1.0, 0.5)
        >>> evaluation.save("report")
    """
    fixed = by_name(budgets)
    listed = [norms] if isinstance(norms, str | Norm) else [*USUAL_NORMS * (not fixed)] if norms is None else norms
    curves = [*listed, *(attack.norm for attack in attacks if resolve(attack.norm).name not in fixed)]
    given = list(map(resolve, [*curves, *(budgets or ()), *(attack.norm for attack in attacks)]))
    wanted, curve_names = {norm.name: norm for norm in given}, [norm.name for norm in map(resolve, curves)]
    feature_names = feature_names_of(x) if feature_names is None else list(map(str, feature_names))
    data, settings = as_arrays(model, x, labels, settings)
    x, labels, names = data.x, data.labels, data.names if names is None else names
    class_names = data.class_names if class_names is None else class_names
    if labels is None or not wanted:
        raise ValueError("evaluate needs the true labels and at least one norm.")
    if len({(norm.name, describe(norm)) for norm in given}) > len(wanted):
        raise ValueError("Two norms with other settings have the same name. Evaluate them one at a time.")
    title = naming.model_name(model) if model_name is None else str(model_name)
    model = model if class_names is None else with_class_count(model, len(class_names))
    if not isinstance(x, np.memmap):
        require_room(getattr(x, "shape", ()))
    planned = [minimal(wanted[name]) for name in curve_names]
    planned += [within(wanted[name], next(filter(None, own), 0)) for name, own in fixed.items()]
    study, *_ = [Study.of(attack, model, x, labels, settings) for attack in (*planned, *attacks)]
    classifier, size = study.setting.model, len(study.inputs.x)
    starts = starts_for(start, list(wanted), study.inputs.x)
    for argument, entries, count in (
        ("class_names", class_names, _class_count(study)),
        ("names", names, size),
        ("feature_names", feature_names, study.setting.threat.low.size),
    ):
        if entries is not None and len(entries) != count:
            raise ValueError(f"{argument} has {len(entries)} entries, where {count} are needed.")
    source = None
    if surrogate is not None:
        # Its runs have the same data and settings as the model's, so they need a folder apart.
        folder = settings.get("checkpoint")
        source = Study.of(
            minimal(), surrogate, x, labels, settings | {"checkpoint": folder and Path(folder, "surrogate")}
        )
    correct = study.answers().correct
    require_units(study, correct)
    correct = correct if classifier.draws.random else correct > 0

    results, checks = {}, model_checks(study, correct)
    for name, norm in wanted.items():
        further = [attack for attack in attacks if resolve(attack.norm).name == name]
        challenge, first = Challenge(study, norm, source), {"start": starts[name], "history": history}
        results[name], own = _attacked(challenge, name in curve_names, fixed.get(name, []), further, passes, first)
        checks += own
    return Evaluation(
        x=study.inputs.x,
        correct=correct,
        results=results,
        distances={name: study.distances(results[name], norm) for name, norm in wanted.items()},
        budgets=fixed,
        curves=[name for name in wanted if name in curve_names],
        checks=checks,
        eight_bit=naming.is_eight_bit(study.inputs.x, study.setting.threat),
        model_name=title,
        data_name=naming.data_name(study.inputs.x) if data_name is None else str(data_name),
        class_names=class_names,
        names=names,
        feature_names=feature_names,
    )


def _class_count(study: Study) -> int:
    """Tags count as classes."""
    shape = study.setting.model.output_shape
    return shape[0] if isinstance(study.setting.threat.goal, Multilabel) else shape[-1]


def _attacked(
    challenge: Challenge,
    curve: bool,
    budgets: list[float],
    further: list[Attack],
    passes: int | None,
    first: dict[str, Any],
) -> tuple[Result, list[Check]]:
    """One norm. Each budget, from the smallest, is tried on the inputs that still stand at it.

    `first` holds the options that only the first attack gets.
    """
    study, norm, model = challenge.study, challenge.norm, challenge.study.setting.model
    curve_passes, budget_passes = (
        (steps if model.feedback == "gradients" else BLACK_BOX_STEPS) * model.draws.per_pass
        if passes is None
        else passes
        for steps in (CURVE_STEPS, DEFAULT_PASSES)
    )
    bounded = [within(norm, budget, passes=budget_passes) for budget in budgets]
    chosen = [minimal(norm, passes=curve_passes) if curve else bounded[0], *further]
    result = functools.reduce(merged, map(study.attack, further), study.attack(chosen[0], **first))
    if curve:
        result, checks = challenge.of_distances(result, curve_passes)
    for budget, attack in list(zip(budgets, bounded, strict=True))[not curve :]:
        if len(rows := study.standing_rows(result, norm, budget)):
            chosen.append(attack)
            start = None if first["start"] is None else rows_of(first["start"], rows)
            result = merged(result, study.attack(attack, rows, start=start), rows)
    if not curve:
        result, checks = challenge.of_budgets(result, budgets, budget_passes)
    record = result.record and dataclasses.replace(result.record, attack=" and ".join(map(describe, chosen)))
    return result.replace(record=record), [*checks, *trouble_checks(result)]
