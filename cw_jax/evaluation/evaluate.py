"""`cw.evaluate`: how robust a model is, and whether to believe the answer."""

import dataclasses
import functools
import html
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from cw_jax.attacks import minimal
from cw_jax.core.record import describe
from cw_jax.evaluation.diagnostics import attack_signs, model_signs, require_units
from cw_jax.evaluation.findings import Findings
from cw_jax.evaluation.report import exports, figures
from cw_jax.evaluation.report import page as report
from cw_jax.evaluation.study import Study, merged
from cw_jax.execution.attack import Attack
from cw_jax.files import atomic, paths, results
from cw_jax.files.dataset import require_room
from cw_jax.models.batch import Model
from cw_jax.models.black_box import with_class_count
from cw_jax.norms import NAMES, Norm, resolve

STEPS, BLACK_BOX_STEPS = 500, 5000
FILES = ("report.html", "inputs.csv", "summary.json")


class Evaluation(Findings):
    """What `cw.evaluate` found. It prints as a summary, and displays as the report in a notebook.

    Attributes:
        results: For each norm, a `Result` with the closest example for each input.
        warnings: The signs of a misleading answer, each with its `name`, `finding` and `remedy`.
    """

    def plot_accuracy(self) -> Figure:
        """Draw accuracy against budget, with its 95% interval, for each norm.

        Returns:
            A matplotlib figure.
        """
        return figures.accuracy(self)

    def plot_examples(self, norm: str) -> Figure:
        """Draw the closest examples found, for images.

        Args:
            norm: The name of one of the norms evaluated.

        Returns:
            A matplotlib figure.
        """
        return figures.closest(self, norm)

    def to_html(self) -> str:
        """The report.

        Returns:
            One web page, with its pictures inside it.
        """
        return report.page(self)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write report.html, inputs.csv, summary.json, and each norm's result for `cw.load`.

        Args:
            folder: Where to write.
            overwrite: Whether to replace an earlier report there.
        """
        folder = paths.expand(folder)
        require_free(folder, overwrite, self.results)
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


def require_free(folder: Path, overwrite: bool, norms: Iterable[str] = ()) -> None:
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise NotADirectoryError(f"{folder} cannot be a folder: a file is in the way.")
    names = (*FILES, *(f"{norm}.npz" for norm in (*NAMES, *norms)))
    if not overwrite and (taken := [name for name in names if (folder / name).exists()]):
        raise FileExistsError(
            f"{folder / taken[0]} exists. Choose another folder, or give --overwrite (overwrite=True)."
        )


def evaluate(
    model: Model,
    x: ArrayLike,
    labels: ArrayLike,
    norms: str | Norm | Sequence[str | Norm] = ("l2", "linf"),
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
        norms: Any of "l2", "linf", "l1", "l0" and your own `cw.Norm`.
        passes: For `cw.attacks.minimal`, per input and norm. By default 500, or 5,000 for a black box, times
            the draws of a random model.
        attacks: Further attacks, whose norms are evaluated too.
        surrogate: An undefended model for the same task. Examples that transfer from it should not beat the attack.
        class_names: For the report, in the order of the model's outputs.
        names: For the report, one for each input.
        **settings: For `cw.run`, such as bounds, levels, mask, checkpoint and progress.

    Returns:
        The figures, the examples and any warnings.

    Example:
        >>> x = np.float32([[0.7, 0.3], [0.1, 0.9]])
        >>> evaluation = cw.evaluate(lambda x: 2 * x, x, [0, 1], norms="l2", passes=100)
        >>> evaluation.clean_accuracy, evaluation.robust_accuracy("l2", 0.4).value
        (1.0, 0.5)
        >>> evaluation.save("report")
    """
    given = [*([norms] if isinstance(norms, str | Norm) else norms), *(attack.norm for attack in attacks)]
    wanted = {norm.name: norm for norm in map(resolve, given)}
    if labels is None or not wanted:
        raise ValueError("evaluate needs the true labels and at least one norm.")
    if len({(norm.name, describe(norm)) for norm in map(resolve, given)}) > len(wanted):
        raise ValueError("Two norms with other settings have the same name. Evaluate them one at a time.")
    model = model if class_names is None else with_class_count(model, len(class_names))
    require_room(getattr(x, "shape", ()))
    study, *_ = [Study.of(attack, model, x, labels, settings) for attack in (*map(minimal, wanted.values()), *attacks)]
    classifier = study.setting.model
    for title, listed, count in (
        ("class_names", class_names, classifier.classes),
        ("names", names, len(study.inputs.x)),
    ):
        if listed is not None and len(listed) != count:
            raise ValueError(f"{title} has {len(listed)} entries, where {count} are needed.")
    source = None
    if surrogate is not None:
        # Its runs have the same data and settings as the model's, so they need a folder apart.
        folder = settings.get("checkpoint")
        source = Study.of(
            minimal(), surrogate, x, labels, settings | {"checkpoint": folder and Path(folder, "surrogate")}
        )
    if passes is None:
        passes = (STEPS if classifier.feedback == "gradients" else BLACK_BOX_STEPS) * classifier.draws.per_pass
    correct = study.answers().correct
    require_units(study, correct)

    closest, warnings = {}, []
    for name, norm in wanted.items():
        chosen = [minimal(norm, passes=passes), *(attack for attack in attacks if resolve(attack.norm).name == name)]
        result = functools.reduce(merged, map(study.attack, chosen))
        record = result.record and dataclasses.replace(result.record, attack=" and ".join(map(describe, chosen)))
        closest[name], signs = attack_signs(study, norm, result.replace(record=record), passes, source)
        warnings += signs
    correct = correct if classifier.draws.random else correct > 0
    warnings = model_signs(study, correct) + warnings
    return Evaluation(study.inputs.x, correct, wanted, closest, warnings, class_names, names)
