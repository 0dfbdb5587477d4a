"""Measure each speed target on a GPU, and run the tests there. It needs no network, and stops within ten minutes."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

# Each suite's options, and the most seconds that it may take. The tests have the rest.
SUITES = {
    "time_to_peer": ([], 170),
    "autoattack": (["--norms", "linf", "--only", "mnist_cnn_a_adv", "cifar_resnet20_at", "mnist"], 130),
    "parallel_search": (["--scale", "0.5"], 60),
}
TARGETS = {"mnist": 20, "cifar": 10, "autoattack": 50, "parallel_search": 3}  # Times faster.


def main():
    parser = argparse.ArgumentParser(prog="python -m experiments.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("results"), help="where the tables and the tests' log go")
    parser.add_argument("--seconds", type=float, default=580, help="for everything")
    parser.epilog = "Other options, such as --models and --data, go to experiments.benchmark."
    arguments, others = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    end, finished = time.monotonic() + arguments.seconds, {}
    for suite, (options, seconds) in SUITES.items():
        (arguments.out / f"{suite}.csv").unlink(missing_ok=True)
        command = ["experiments.benchmark", suite, *options, *others, "--out", arguments.out]
        finished[suite] = _run(command, min(seconds, end - time.monotonic()))
    with (arguments.out / "tests.log").open("w") as log:
        command = ["pytest", "--verbose", "--tb=short", "--maxprocesses", os.cpu_count()]
        finished["tests"] = _run(command, end - time.monotonic(), log)
    print(pd.DataFrame(speedups(arguments.out)).to_markdown(index=False, floatfmt=".1f"))
    print(*(f"{name}: {'done' if done else 'FAILED OR CUT SHORT'}" for name, done in finished.items()), sep="\n")
    return int(not all(finished.values()))


def speedups(folder):
    def row(measure, reached, target, as_good):
        return {"measure": measure, "times faster": reached, "target": target, "met": reached >= target and as_good}

    tables = {path.stem: pd.read_csv(path) for suite in SUITES if (path := folder / f"{suite}.csv").exists()}
    if "time_to_peer" in tables:
        for _, last in tables["time_to_peer"].groupby(["model", "norm"]).tail(1).iterrows():
            title, target = f"{last.peer}'s {last.norm} on {last.model}", TARGETS[last.model.partition("_")[0]]
            yield row(title, last["its time / ours"], target, last["our score / its"] <= 1)
    if "autoattack" in tables:
        for _, cell in tables["autoattack"].iterrows():
            as_good = cell["robust: ours"] <= cell["theirs"]
            yield row(f"AutoAttack on {cell.model}", cell["their time / ours"], TARGETS["autoattack"], as_good)
    if "parallel_search" in tables:
        (_, serial), *others = tables["parallel_search"].iterrows()
        for _, other in others:
            faster = serial["seconds for one"] / other["seconds for one"]
            as_good = other["mean distance"] <= 1.01 * serial["mean distance"]
            yield row(f"{other.search} against {serial.search}", faster, TARGETS["parallel_search"], as_good)


def _run(module, seconds, output=None):
    """JAX and PyTorch share the GPU, so neither may take its memory ahead."""
    command, environment = [sys.executable, "-m", *map(str, module)], {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen(
        command, stdout=output, stderr=output, env=os.environ | environment, process_group=0
    ) as child:
        try:
            return child.wait(max(seconds, 0)) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    raise SystemExit(main())
