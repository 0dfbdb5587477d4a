"""Every tuned constant of `within`. `python -m experiments.tuning --attack within` retunes `BY_NORM`."""

from cw_jax.attacks.minimal import settings as minimal
from cw_jax.norms import Norm

DEFAULT_PASSES = 2000
FIRST_LENGTH = 6  # Of a class's first trial.
GROWTH = 2  # Each later one takes this many times the passes that the class has had,
LEAST_LONG_TRIALS = 5  # but this many must fit in `passes`.
LEAST_PASSES = 54  # Before an input is out of reach. With fewer, a gradient that misleads could not be told from that.
EDGE = 0.003  # A class that seems to need this share more than the budget earns half of the passes.
MOST_HOPE = 0.5  # Of the margin that a class still lacks: the most that a further trial is expected to gain.
LEAST_GAIN = 0.1  # Of its clean margin. A class that has gained less earns as much as if it had gained this.
RANDOM_STREAK = 8  # Successes in a row that end the search on a random model.


class Settings(minimal.Settings):
    """Those of `minimal`'s trials, where the change so far is the budget."""

    caution: float = 1.0
    quieting: float = 3.0  # The noise falls as this power of the share of the trial that remains.
    full_heat: float = 400.0  # A trial shorter than this has less noise, by the power `boldness_growth`.


# A user's own norm has those of L1.
BY_NORM: dict[str, dict[str, float]] = {
    "linf": dict(
        smoothing=2.7,
        sharpening=5.8,
        momentum=0.37,
        size=3.0,
        annealing=1.2,
        noise=4.7,
        quieting=3.0,
        full_heat=460.0,
        boldness_growth=0.39,
        preconditioning=0.84,
        gradient_floor=0.009,
    ),
    "l2": dict(
        smoothing=9.9,
        sharpening=4.4,
        momentum=0.22,
        size=6.2,
        annealing=1.9,
        noise=2.6,
        quieting=5.7,
        full_heat=240.0,
        boldness_growth=0.78,
        preconditioning=0.08,
    ),
    "l1": dict(
        smoothing=14.0,
        sharpening=2.5,
        momentum=0.36,
        size=3.0,
        annealing=1.4,
        noise=1.2,
        quieting=4.1,
        full_heat=520.0,
        boldness_growth=0.82,
        preconditioning=0.57,
        gradient_floor=0.004,
    ),
    "l0": minimal.BY_NORM["l0"],
}


def settings_for(norm: Norm) -> Settings:
    return Settings(**BY_NORM.get(norm.name, BY_NORM["l1"]))
