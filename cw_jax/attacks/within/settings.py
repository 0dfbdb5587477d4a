"""Every tuned constant of `within`. `python -m experiments.tuning --attack within` retunes `Settings`."""

from cw_jax.attacks.minimal import settings as minimal
from cw_jax.norms import Norm

DEFAULT_PASSES = 2000
LEAST_CANDIDATES = 6  # With fewer classes to aim for, some are also tried from random starts.
FIRST_LENGTH = 6  # Of a class's first trial.
GROWTH = 2  # Each later one takes this many times the passes that the class has had,
LEAST_LONG_TRIALS = 8  # but this many must fit in `passes`.
POLISHED = 100  # A trial this long is followed by one from the best point,
POLISH_LENGTH = 0.4  # with this share of its length,
POLISH_HEAT = 0.18  # and about this share of its step size.
LEAST_PASSES = 54  # Before an input is out of reach. With fewer, a gradient that misleads could not be told from that.
EDGE = 0.035  # A class earns half of the passes if the margin that it lacks is this share of its last trial's progress.
LEAST_PROGRESS = 0.03  # Of the margin that it has gained. Every trial is credited with this,
LEAST_GAIN = 0.1  # and every class with this share of its clean margin.
RANDOM_LEAD = 8  # The search on a random model ends when recent successes outnumber failures by this many.


class Settings(minimal.Settings):
    """Those of `minimal`'s trials, with their values for L1 and for a user's own norm."""

    caution: float = 1.0
    smoothing: float = 9.5
    sharpening: float = 1.6
    momentum: float = 0.28
    size: float = 1.5
    annealing: float = 1.2
    noise: float = 0.3
    boldness_growth: float = 0.75
    preconditioning: float = 0.45
    gradient_floor: float = 0.0025

    quieting: float = 3.0  # The noise falls as this power of the share of the trial that remains.
    widening: float = 2.6  # A trial begins with this many budgets to spare,
    narrowing: float = 0.45  # and loses them over this share of its length.
    cooling: float = 0.18  # The power of a trial's length by which its steps are smaller, and fall sooner.
    memory: float = 55.0  # The steps over which each feature's gradient is sized.


BY_NORM: dict[str, dict[str, float]] = {
    "l1": {},
    "l2": {
        "sharpening": 4.0,
        "size": 5.0,
        "annealing": 2.4,
        "noise": 1.1,
        "quieting": 6.5,
        "boldness_growth": 0.4,
        "preconditioning": 0.05,
        "widening": 1.8,
        "narrowing": 0.27,
    },
    "linf": {
        "smoothing": 3.0,
        "sharpening": 5.5,
        "momentum": 0.45,
        "size": 1.6,
        "annealing": 1.45,
        "noise": 1.9,
        "boldness_growth": 0.3,
        "preconditioning": 0.8,
        "gradient_floor": 1e-5,
        "widening": 0.0,
    },
    "l0": {"smoothing": 13.0, "sharpening": 1.0, "momentum": 0.4},
}


def settings_for(norm: Norm) -> Settings:
    return Settings(**BY_NORM.get(norm.name, {}))
