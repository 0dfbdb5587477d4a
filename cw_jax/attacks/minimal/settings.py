"""The tuned settings of `minimal`, for each norm. A user's own norm takes those of L1."""

import math

from cw_jax.attacks.minimal.halving import Stage
from cw_jax.attacks.minimal.proximal import Proximal

STEPS = {
    "l2": Proximal(
        size=2.4,
        first_trial_size=0.5,
        last_size=18.0,
        momentum=0.6,
        preconditioning=0.1,
        last_preconditioning=0.02,
        noise=0.9,
        noise_growth=0.4,
        tail=3.0,
        memory=0.0,
        trust=0.4,
        last_trust=0.05,
        overshoot=0.02,
    ),
    "linf": Proximal(
        size=0.8,
        first_trial_size=1.0,
        last_size=1.7,
        momentum=0.45,
        preconditioning=0.9,
        last_preconditioning=0.6,
        noise=1.0,
        noise_growth=0.5,
        tail=1.0,
        memory=0.0,
        trust=0.25,
        last_trust=0.05,
        overshoot=0.005,
    ),
    "l1": Proximal(
        size=2.4,
        first_trial_size=3.0,
        last_size=16.0,
        momentum=0.35,
        preconditioning=0.75,
        last_preconditioning=0.05,
        noise=0.8,
        noise_growth=0.0,
        tail=12.0,
        memory=0.5,
        trust=8.0,
        last_trust=0.05,
        overshoot=0.08,
    ),
    "l0": Proximal(
        size=0.16,
        first_trial_size=6.0,
        last_size=150.0,
        momentum=0.2,
        preconditioning=0.7,
        last_preconditioning=0.05,
        noise=0.03,
        noise_growth=0.0,
        tail=30.0,
        memory=0.6,
        trust=20.0,
        last_trust=0.2,
        overshoot=0.08,
    ),
}
STAGES = {
    "l2": (Stage(1, 0.18, math.inf), Stage(0.55, 0.2, 1.6), Stage(0.25, 0.2, 1.2)),
    "linf": (Stage(1, 0.18, math.inf), Stage(0.55, 0.2, 1.6), Stage(0.25, 0.2, 1.2)),
    "l1": (Stage(1, 0.18, math.inf), Stage(0.5, 0.1, 1.2), Stage(0.3, 0.9, 1.8)),
    "l0": (Stage(1, 0.55, math.inf), Stage(0.6, 0.05, 1.6), Stage(0.4, 0.25, 4.0)),
}
SWAP_STAGES = (Stage(1, 0.18, math.inf), Stage(0.55, 0.15, 1.15), Stage(0.3, 0.06, 1.2))
INFEASIBILITY_PENALTY = {"l2": 1.4, "linf": 1.4, "l1": 1.0, "l0": 4.0, "swaps": 1.3}
# Of ReLU's slope. In the other norms it gains less than the passes and the time that it costs.
SMOOTHING = {"l2": None, "linf": None, "l1": None, "l0": 0.3, "swaps": 0.6}
