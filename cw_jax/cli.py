"""The `cw-jax` command."""

import argparse
import codecs
import contextlib
import gc
import importlib
import io
import os
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np

import cw_jax as cw
from cw_jax.core.arguments import require_budget
from cw_jax.files import atomic, cache, paths
from cw_jax.files.models import HUB
from cw_jax.models.black_box import BlackBox
from cw_jax.norms import NAMES

DEMO_DIGITS, DEMO_PASSES = 100, 300
ATTACKS = {
    **{name: getattr(cw.attacks, name) for name in ("l2", "linf", "l0")},
    **{name: getattr(cw.baselines, name) for name in cw.baselines.__all__},
}
FAILED, WARNED, INTERRUPTED = 1, 3, 130
ASCII_SPELLINGS = str.maketrans({"∞": "inf", "×": "x", "→": "->", "±": "+/-", "≤": "<=", "≥": ">=", "κ": "kappa"})


def main(argv: Sequence[str] | None = None) -> int:
    codecs.register_error("cw_jax.spell", _spell_in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="cw_jax.spell")
    arguments = _parser().parse_args(argv)
    if argv is None:  # The process is ours, so the collector can skip JAX's modules.
        gc.freeze()
    try:
        with warnings.catch_warnings():
            _cache_other_programs()
            warnings.showwarning = lambda message, *_, **__: _print_line("warning", str(message))
            return _evaluate(arguments) if arguments.command else _demo()
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if getattr(arguments, "traceback", False):
            raise
        kind = "" if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: "
        _print_line("error", " ".join([f"{kind}{error}", *getattr(error, "__notes__", ())]))
        return FAILED


def _cache_other_programs() -> None:
    """Building a model can compile many small programs. The command owns its process, so JAX's cache keeps them."""
    if cache.size_limit() and jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):
            (folder := cache.made_folder() / "jax").mkdir(exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", int(min(cache.size_limit() / 10, sys.maxsize)))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _spell_in_ascii(error: UnicodeError) -> tuple[bytes, int]:
    """Stands in for characters that the output's encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(ASCII_SPELLINGS)
    return text.encode("ascii", "backslashreplace"), error.end


def _print_line(kind: str, message: str) -> None:
    print(f"cw-jax: {kind}: {' '.join(message.split())}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cw-jax",
        description="Find the smallest changes that fool a classifier. With no command, attack bundled MNIST digits.",
    )
    parser.add_argument("--version", action="version", version=cw.__version__)
    evaluate = parser.add_subparsers(dest="command").add_parser(
        "evaluate",
        help="measure your own model and write a report",
        description="Measure a model's robustness, and write report.html, inputs.csv, summary.json and the results.",
        epilog=f"Exit status: 0 no problem detected, {FAILED} error, 2 bad usage, {WARNED} finished with warnings.",
    )
    add = evaluate.add_argument
    add(
        "--model",
        required=True,
        help="hf:NAME from the Hugging Face hub; a .keras or .onnx file; or MODULE:FUNCTION, which takes no arguments "
        "and returns the model, or is a black_box",
    )
    add(
        "--data",
        required=True,
        help="an .npz, .npy or .csv file; a folder of images, with subfolders or labels.csv; or a TFDS name",
    )
    add("--labels", help="for a folder, a CSV file of labels; for an .npy file, another; for a table, their column")
    add("--out", required=True, type=paths.expand, metavar="DIR", help="the folder to write to")
    add(
        "--norm",
        nargs="+",
        action="extend",
        choices=NAMES,
        help="find the least distances (default, with no --budget: l2 linf)",
    )
    add(
        "--budget",
        nargs="+",
        action="extend",
        type=_budgets,
        metavar="NORM=SIZE",
        help="decide the accuracy at these, such as linf=8/255 l2=0.25,0.5",
    )
    add(
        "--passes",
        type=int,
        help="the most for one input (default: 500 for a norm, 2000 for a budget, 5000 for a black box)",
    )
    add("--attack", nargs="+", action="extend", choices=ATTACKS, help="the paper's attacks or baselines to run as well")
    add("--count", type=int, default=1000, help="the most inputs to use (default: 1000)")
    add("--split", default="test", help="of a TFDS data set or an .npz (default: test)")
    add("--classes", metavar="FILE", help="class names in the order of the model's outputs, one on each line")
    add("--size", type=int, help="scale and centre-crop images to this square")
    add("--channels-first", action="store_true", help="turn NHWC images into NCHW; a bare PyTorch module gets that")
    bounds = "the range of the model's input (default: 0 1); uint8 data is scaled to it, other data used as stored"
    add("--bounds", nargs=2, type=float, default=(0.0, 1.0), metavar=("LOW", "HIGH"), help=bounds)
    add("--levels", type=int, help="values that an input can take; 0 for any (default: 256 for uint8 data, else 0)")
    add("--top-k", type=int, metavar="K", help="an input is correct while its class is among the K likeliest")
    add("--start", metavar="PATH", help="go on from these examples: an earlier report's folder, a result, or an .npy")
    add("--history", action="store_true", help="show in the report how the distances fell")
    add("--seed", type=int, default=0)
    add("--checkpoint", type=paths.expand, metavar="DIR", help="keeps finished work, so that the command can resume")
    add("--overwrite", action="store_true", help="replace an earlier report in DIR")
    add("--quiet", action="store_true", help="show no progress bar")
    add("--traceback", action="store_true", help="show where an error came from")
    return parser


def _budgets(text: str) -> tuple[str, list[float]]:
    norm, _, sizes = text.lower().partition("=")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if (norm := norm.strip()) in NAMES:
            return norm, [require_budget(float(Fraction(size))) for size in sizes.split(",")]
    raise argparse.ArgumentTypeError(f"{text!r} must be one of {', '.join(NAMES)} and a size, such as linf=8/255")


def _demo() -> int:
    atomic.require_writable(Path.cwd())
    began = time.perf_counter()
    x, labels = cw.zoo.digits(DEMO_DIGITS)
    result = cw.run(cw.attacks.minimal("l2", passes=DEMO_PASSES), cw.zoo.load("mnist"), x, labels, levels=256)
    print(f"{result}\nSuccess {result.success.mean():.0%} in {time.perf_counter() - began:.1f} s, compiling included")
    names = (Path(f"cw-jax{f'-{number}' * (number > 1)}.png") for number in range(1, sys.maxsize))
    path = next(name for name in names if not name.exists())
    cw.plots.examples(x, result).savefig(path, dpi=120)
    print(f"Wrote {path}")
    return 0


def _evaluate(arguments: argparse.Namespace) -> int:
    from cw_jax.evaluation.report.folders import require_free

    require_free(arguments.out, arguments.overwrite)
    atomic.require_writable(arguments.out)
    # Building the model first lets its module register a TensorFlow Dataset of its own.
    model = _build(arguments.model)
    is_hub, is_file = arguments.model.startswith(HUB), paths.expand(arguments.data).is_file()
    data = cw.load_data(
        arguments.data,
        split=arguments.split,
        count=arguments.count,
        size=arguments.size or (model.crop if is_hub and not is_file else None),
        classes=arguments.classes or (model.class_names if is_hub else None),
        labels=arguments.labels,
    )
    if arguments.channels_first:
        data = data._replace(x=np.moveaxis(data.x, -1, 1))
    budgets: dict[str | cw.Norm, list[float]] = defaultdict(list)
    for norm, sizes in arguments.budget or ():
        budgets[norm] += sizes
    evaluate = cw.evaluate  # Imported first, so that two threads do not import at once.
    drawing = _imported_meanwhile()
    evaluation = evaluate(
        model,
        data,
        norms=arguments.norm,
        budgets=budgets,
        passes=arguments.passes,
        attacks=[ATTACKS[name]() for name in arguments.attack or ()],
        model_name=arguments.model,
        data_name=arguments.data,
        goal=None if arguments.top_k is None else cw.goals.top_k(arguments.top_k),
        start=arguments.start,
        history=arguments.history,
        bounds=tuple(arguments.bounds),
        key=jax.random.key(arguments.seed) if arguments.seed else None,
        checkpoint=arguments.checkpoint,
        progress=not arguments.quiet,
        **({} if arguments.levels is None else {"levels": arguments.levels or None}),
    )
    drawing.join()
    evaluation.save(arguments.out, overwrite=arguments.overwrite)
    print(f"{evaluation}\nWrote {arguments.out / 'report.html'}")
    return WARNED if evaluation.warnings else 0


def _imported_meanwhile() -> threading.Thread:
    """Matplotlib loads while XLA works."""
    (thread := threading.Thread(target=importlib.import_module, args=("matplotlib.figure",))).start()
    return thread


def _build(name: str) -> Any:
    module, _, function = name.rpartition(":")
    if name.startswith(HUB) or not module or not function.isidentifier():
        return cw.load_model(name)
    if module.endswith(".py"):
        if not (path := paths.expand(module)).is_file():
            raise paths.not_found(path)
        sys.path.insert(0, str(path.resolve().parent))
        module = path.stem
    else:
        sys.path.insert(0, os.getcwd())
    named = getattr(importlib.import_module(module), function)
    return named if isinstance(named, BlackBox) else named()
