"""`cw.evaluate`: how robust a model is, and whether to believe the answer."""

import dataclasses
import functools
import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cw_jax.attacks import minimal
from cw_jax.core.record import describe
from cw_jax.core.result import Status
from cw_jax.evaluation.diagnostics import attack_signs, model_signs
from cw_jax.evaluation.findings import Findings
from cw_jax.evaluation.report import exports, figures
from cw_jax.evaluation.report import page as report
from cw_jax.evaluation.study import Study, merged
from cw_jax.execution.attack import Attack
from cw_jax.files import atomic, results
from cw_jax.files.dataset import require_room
from cw_jax.models.classifier import Model
from cw_jax.norms import NAMES

STEPS = 500
FILES = ("report.html", "inputs.csv", "summary.json", *(f"{norm}.npz" for norm in NAMES))


class Evaluation(Findings):
    """Prints as a summary, and displays as the report in a notebook."""

    def plot_accuracy(self) -> Figure:
        """Accuracy against budget, with its 95% interval, for each norm."""
        return figures.accuracy(self)

    def plot_examples(self, norm: str) -> Figure:
        """The closest examples found in this norm, for images."""
        return figures.closest(self, norm)

    def to_html(self) -> str:
        return report.page(self)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write report.html, inputs.csv, summary.json, and each norm's result for `cw.load`."""
        require_free(Path(folder), overwrite)
        texts = {"report.html": self.to_html(), "summary.json": exports.json_text(self)}
        for norm, result in self.results.items():
            results.save(Path(folder, f"{norm}.npz"), result)
        exports.input_table(self).to_csv(Path(folder, "inputs.csv"))
        for name, text in texts.items():
            atomic.write(Path(folder, name), text)
        for norm in NAMES.keys() - self.results.keys():
            Path(folder, f"{norm}.npz").unlink(missing_ok=True)

    def _repr_html_(self) -> str:
        # A frame keeps the page's style out of the notebook.
        return (
            f'<iframe sandbox srcdoc="{html.escape(self.to_html())}" style="width:100%;height:52rem;border:0"></iframe>'
        )


def require_free(folder: Path, overwrite: bool) -> None:
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise NotADirectoryError(f"{folder} cannot be a folder: a file is in the way.")
    if not overwrite and (taken := [name for name in FILES if (folder / name).exists()]):
        raise FileExistsError(
            f"{folder / taken[0]} exists. Choose another folder, or give --overwrite (overwrite=True)."
        )


def evaluate(
    model: Model,
    x: Any,
    labels: Any,
    norms: str | Sequence[str] = ("l2", "linf"),
    *,
    passes: int | None = None,
    attacks: Sequence[Attack] = (),
    surrogate: Model | None = None,
    class_names: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Attack every input in each norm, keep the closest examples, and check for signs of a misleading answer.

    Args:
        model: As for an attack.
        x: A batch of inputs.
        labels: Their true classes.
        norms: Any of "l2", "linf", "l1" and "l0".
        passes: For `cw.attacks.minimal`, per input and norm. By default 500, times the draws of a random model.
        attacks: Further attacks, whose norms are evaluated too.
        surrogate: An undefended model for the same task. Examples that transfer from it should not beat the attack.
        class_names: For the report, in the order of the model's outputs.
        names: For the report, one for each input.
        **settings: For `cw.run`, such as bounds, levels, mask, checkpoint and progress.
    """
    wanted = list(
        dict.fromkeys([*([norms] if isinstance(norms, str) else norms), *(attack.norm for attack in attacks)])
    )
    if labels is None or not wanted:
        raise ValueError("evaluate needs the true labels and at least one norm.")
    require_room(getattr(x, "shape", ()))
    study, *_ = [Study.of(attack, model, x, labels, settings) for attack in (*map(minimal, wanted), *attacks)]
    classifier = study.setting.model
    for title, given, count in (
        ("class_names", class_names, classifier.classes),
        ("names", names, len(study.inputs.x)),
    ):
        if given is not None and len(given) != count:
            raise ValueError(f"{title} has {len(given)} entries, where {count} are needed.")
    if surrogate is not None:
        Study.of(minimal(), surrogate, x, labels, settings)
    passes = STEPS * classifier.draws.per_pass if passes is None else passes

    closest, warnings = {}, []
    for norm in wanted:
        chosen = [minimal(norm, passes=passes), *(attack for attack in attacks if attack.norm == norm)]
        result = functools.reduce(merged, map(study.attack, chosen))
        record = result.record and dataclasses.replace(result.record, attack=" and ".join(map(describe, chosen)))
        closest[norm], signs = attack_signs(study, result.with_record(record), passes, surrogate)
        warnings += signs
    # A rejected input is not misclassified, so a defended model's errors are those the attack found already made.
    correct = result.status != Status.ALREADY
    if not classifier.defended:
        correct &= study.predictions() == study.inputs.label
    return Evaluation(study.inputs.x, correct, closest, model_signs(study, correct) + warnings, class_names, names)
