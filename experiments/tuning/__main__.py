"""Retune the settings of `minimal` or `within`, by an evolution strategy on the logarithm of its distances.

Each input is attacked twice, with opposite random changes to all the settings. The ratio of the two distances needs no
reference, and every iteration draws new inputs. Copy the values that it prints into `settings.py`.
"""

import argparse
import dataclasses
import itertools
import pprint
import time
from pathlib import Path

import numpy as np
from scipy.special import expit, logit

from cw_jax.attacks.minimal import settings as minimal
from cw_jax.attacks.within import settings as within
from experiments.benchmark import subjects
from experiments.tuning.trials import Runner

# Pairs of runs in one iteration. The benchmark's other models take no part, so that they can test the result.
PAIRS = {
    "mnist_smallcnn_regular": 4,
    "mnist_smallcnn_ddn": 4,
    "mnist_smallcnn_trades": 4,
    "mnist_ibp": 8,
    "cifar_cnn_a_adv": 8,
    "cifar_resnet20": 1,
}
ATTACKS = {"minimal": minimal, "within": within}
FIRST_INPUT, INPUTS = 200, 300  # The benchmark's are earlier ones.
SHARES = ["momentum", "preconditioning", "error_rate", "multiplier_decay", "measured", "tabu_decay", "narrowing"]
FIXED = ("patience", "forced_growth")  # They matter only toward far classes of large models.
SPREAD, RATE = 0.35, 0.06


class Strategy:
    """A vector of the logarithms of the settings, or their log-odds if they are shares."""

    def __init__(self, attack, norms):
        self.attack = attack
        shared = {(None, name): value for name, value in dataclasses.asdict(attack.Settings()).items()}
        own = {(norm, name): value for norm in norms for name, value in attack.BY_NORM[norm].items()}
        # A setting of 0 is switched off.
        free = {key: value for key, value in (shared | own).items() if key[1] not in FIXED and value}
        self.keys, self.is_share = list(free), np.array([name in SHARES for _, name in free])
        self.vector = np.array([logit(value) if name in SHARES else np.log(value) for (_, name), value in free.items()])

    def values(self, vector):
        return dict(zip(self.keys, np.where(self.is_share, expit(vector), np.exp(vector)).tolist(), strict=True))

    def applies(self, norm):
        own = self.attack.BY_NORM[norm]
        return np.array([owner == norm or owner is None and name not in own for owner, name in self.keys])

    def settings(self, norm, vector):
        items = itertools.compress(self.values(vector).items(), self.applies(norm))
        return self.attack.Settings(**self.attack.BY_NORM[norm] | {name: value for (_, name), value in items})


class Cell:
    """One model, norm and kind of goal. Its vote counts for more if its distances vary little."""

    def __init__(self, runner, pairs):
        self.runner, self.pairs, self.history = runner, pairs, []

    def gradient(self, strategy, passes, random):
        """An estimate, and its variance."""
        norm, applies = self.runner.norm, strategy.applies(self.runner.norm)
        signs = random.choice([-1, 1], (self.pairs, len(applies))) * applies
        settings = [strategy.settings(norm, strategy.vector + SPREAD * sign) for sign in (*signs, *-signs)]
        rows, offsets = (np.tile(random.integers(*ends, self.pairs), 2) for ends in ((0, INPUTS), (1, 10)))
        distances = self.runner.distances(settings, passes, rows, offsets, random.integers(2**31)).reshape(2, -1)
        with np.errstate(invalid="ignore", divide="ignore"):
            losses = np.nan_to_num(np.log(distances[0] / distances[1])).clip(-0.5, 0.5)
        self.history.extend(np.abs(losses))
        typical = np.mean(self.history) + 0.002
        weight = typical**-0.65 / np.sqrt(self.pairs)
        return weight * losses.clip(-5 * typical, 5 * typical) @ signs, self.pairs * (weight * typical) ** 2 * applies


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m experiments.tuning", description=__doc__)
    parser.add_argument("--models", type=Path, help="as for the benchmark; without it, only the bundled net is used")
    parser.add_argument("--data", type=Path, help="a folder holding cifar10.npz")
    parser.add_argument("--attack", choices=ATTACKS, default="minimal")
    parser.add_argument("--norms", nargs="+", choices=minimal.BY_NORM, default=list(minimal.BY_NORM))
    parser.add_argument("--budgets", type=int, nargs="+", default=[100, 100, 100, 300], help="passes, taken in turn")
    parser.add_argument("--minutes", type=float, default=60, help="after the first iteration, which compiles")
    arguments = parser.parse_args(argv)
    strategy, random, cells = Strategy(ATTACKS[arguments.attack], arguments.norms), np.random.default_rng(0), []
    for name, pairs in (PAIRS if arguments.models else {"mnist": 4}).items():
        subject = subjects.load(name, arguments.models, arguments.data).correct(INPUTS, FIRST_INPUT)
        tasks = itertools.product(arguments.norms, (False, True))
        cells += [Cell(Runner(subject, *task, arguments.attack == "within"), pairs) for task in tasks]

    began, path = None, []
    for passes in itertools.cycle(arguments.budgets):
        gradient, variance = np.sum([cell.gradient(strategy, passes, random) for cell in cells], 0)
        began = began or time.monotonic()
        progress = min((time.monotonic() - began) / 60 / arguments.minutes, 1)
        strategy.vector = strategy.vector - RATE * (1 - progress / 2) * gradient / np.sqrt(variance + 1e-12)
        path.append(strategy.vector)
        print(f"\riteration {len(path)}, {progress:.0%}", end="", flush=True)
        if progress == 1:
            break
    tuned = {}
    for (norm, name), value in strategy.values(np.mean(path[len(path) // 2 :], 0)).items():
        tuned.setdefault(norm or "Settings", {})[name] = float(f"{value:.2g}")
    print("\n" + pprint.pformat(tuned, sort_dicts=False))
    return tuned


if __name__ == "__main__":
    main()
