"""Every tuned constant of `minimal`. `python -m experiments.tuning` retunes the fields of `Settings`."""

from flax import struct

from cw_jax.core.method import Task

USUAL_PASSES = 100  # The budget, and the length of a trial, that the settings refer to.
RIVALS = 9  # The likeliest wrong classes, which get the first candidates.
MOST_CANDIDATES = 64  # Each holds a copy of the input.
SMOOTHED_LAYERS = 6  # A net with more ReLU layers gets less smoothing in each, since their errors compound.
PLATEAU_GROWTH = 4.0  # Of the linearisation error, at each failed step that left the margin exactly as it was.
MOST_MOVES = 12  # Pixels added or dropped in one step of L0; in a large image, one in this number squared.

# Turning to the search that needs no gradient
EVIDENCE = 20  # Passes before the gradient is judged.
MOST_PROMISED = 20.0  # It is wrong if it promises this many times the margin measured,
MOST_MEASURED = 4.0  # or if the margin moves this many times as far as its length allows.
GRACE = 0.2  # The share of the passes in which the descent then finishes.
QUERIES_PER_FEATURE = 8  # With this many to spare, the search also looks at features that have no gradient.


class Settings(struct.PyTreeNode):
    # Successive halving
    breadth: float = 0.62  # There are as many candidates as rivals to this power,
    breadth_growth: float = 0.6  # times the budget to this one.
    winner_share: float = 1.4  # Of the passes, against 1 for each stage.
    tolerance: float = 0.62  # How far behind the leader a candidate may be, and go on.
    caution: float = 1.25  # The power to which a candidate is penalised for the margin that it still lacks.
    scatter: float = 0.6  # Of a candidate's start, relative to the largest entry of the best change so far.
    patience: float = 40.0  # After this many passes with no success,
    forced_growth: float = 0.04  # each step must grow the change by this share.

    # Gradients
    smoothing: float = 9.2  # The width of ReLU's ramp, in typical activations, for a change as large as the input.
    smoothing_growth: float = 0.42  # The power of the change's size by which it is scaled.
    smoothing_spread: float = 2.2  # Candidates for the same class differ in it by up to this factor.
    sharpening: float = 3.4  # Smoothing and temperature fall as this power of the share of the trial that remains.
    temperature: float = 0.29  # Of the clean margin: how near the worst a goal's condition must be to count.
    last_temperature: float = 0.012
    multiplier_rate: float = 0.21
    multiplier_decay: float = 0.018
    most_slack: float = 4.5  # In temperatures. It bounds how fast a multiplier falls.
    momentum: float = 0.4

    # Proximal steps
    size: float = 2.3  # Of a trial's first step, relative to the change so far.
    noise: float = 2.1  # The same, of the noise in it.
    annealing: float = 3.3  # Both fall as this power of the share of the trial that remains,
    boldness_growth: float = 0.32  # and grow as this power of its length.
    refining: float = 70.0  # The size of the smaller steps that go on to the end, times the trial's length.
    preconditioning: float = 0.72  # The power of each feature's own gradient history that divides it.
    gradient_floor: float = 0.025  # Of the typical feature's: smaller gradients are not scaled up further.
    trust: float = 1.4  # How far one step may change the distance.
    last_trust: float = 0.08
    start_range: float = 1.5  # The same for a candidate's first step, as a factor on the best distance so far.
    error_rate: float = 0.52  # How fast the linearisation error is learnt.
    overshoot: float = 0.0004  # Past the boundary, as a share of the clean margin.

    # Swaps
    measured: float = 0.3  # The weight of a pixel's measured worth against its gradient.
    tabu_decay: float = 0.98
    swapped: float = 0.33  # The largest share of the pixels to swap in one step.
    jitter: float = 0.45  # Of each pixel's appeal.


# Changes to the settings above, which are those of L1 and of a user's own norm.
BY_NORM: dict[str, dict[str, float]] = {
    "l1": {},
    "l2": {"smoothing": 4.7, "size": 1.6, "noise": 3.2},
    "linf": {
        "smoothing": 2.0,
        "noise": 1.15,
        "annealing": 1.75,
        "refining": 8.0,
        "preconditioning": 0.9,
        "trust": 0.14,
    },
    "l0": {"smoothing": 13.0, "sharpening": 1.0},
}


# Further changes for a goal with many conditions. Large or noisy steps would undo more of them than they meet.
AMONG_MANY = {
    **{"smoothing": 1.0, "sharpening": 2.0, "momentum": 0.7, "forced_growth": 0.01},
    **{"temperature": 0.1, "last_temperature": 0.02, "multiplier_rate": 0.15, "most_slack": 3.0},
    **{"size": 0.6, "noise": 0.3, "annealing": 2.0, "refining": 3.0, "trust": 0.2, "error_rate": 0.01},
}
STRICTNESS = 3.0  # The power at which the worst of them takes over from their mean, over a trial.


def settings_for(task: Task) -> Settings:
    return Settings(**BY_NORM.get(task.norm.name, {}) | (AMONG_MANY if task.goal.has_many_conditions else {}))
