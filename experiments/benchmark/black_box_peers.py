"""Other libraries' attacks that need no gradient, each on one NHWC input and within a budget of queries.

A peer is credited with the closest success among all its queries, and is not charged for repeating one.
"""

import contextlib

import foolbox
import numpy as np

from experiments.benchmark.measure import ORDERS


class Spent(Exception):
    """Stops a peer when its budget is used up."""


class Oracle:
    def __init__(self, scores, x, label, norm, queries):
        self.model, self.x, self.label, self.norm, self.queries = scores, x, label, norm, queries
        self.classes, self.seen, self.distance = scores(x[None]).shape[1], {}, np.inf

    def scores(self, batch):
        return np.stack([self._answer(point) for point in np.asarray(batch, np.float32)])

    def labels(self, batch):
        return np.eye(self.classes, dtype=np.float32)[self.scores(batch).argmax(1)]

    def _answer(self, point):
        if (key := point.tobytes()) not in self.seen:
            if len(self.seen) == self.queries:
                raise Spent
            self.seen[key] = scores = self.model(point[None])[0]
            if scores.max() > scores[self.label] and point.min() >= 0 and point.max() <= 1:
                self.distance = min(self.distance, np.linalg.norm((point - self.x).ravel(), ORDERS.get(self.norm, 0)))
        return self.seen[key]


def closest(peer, oracle, **settings):
    np.random.seed(0)
    with contextlib.suppress(Spent):
        peer(oracle, **settings)
    return oracle.distance


def square(oracle, radius):
    """At a fixed radius, so it is given its whole budget at the distance to beat."""
    _from_art("SquareAttack", oracle, oracle.scores, eps=float(radius), max_iter=oracle.queries)


def art_hop_skip_jump(oracle):
    _from_art("HopSkipJump", oracle, oracle.labels, max_iter=oracle.queries, init_size=oracle.queries)


def foolbox_hop_skip_jump(oracle):
    _from_foolbox(foolbox.attacks.HopSkipJumpAttack(constraint=oracle.norm, steps=oracle.queries), oracle)


def pointwise(oracle):
    # By default, the search for a start would take 1,000 queries.
    start = foolbox.attacks.SaltAndPepperNoiseAttack(steps=oracle.queries // 4, channel_axis=3)
    _from_foolbox(foolbox.attacks.PointwiseAttack(start), oracle)


def _from_art(name, oracle, predict, **settings):
    from art.attacks import evasion
    from art.estimators.classification import BlackBoxClassifierNeuralNetwork

    model = BlackBoxClassifierNeuralNetwork(predict, oracle.x.shape, oracle.classes, False, (0, 1))
    attack = getattr(evasion, name)(model, norm=ORDERS[oracle.norm], verbose=False, **settings)
    attack.generate(oracle.x[None], np.eye(oracle.classes)[[oracle.label]])


def _from_foolbox(attack, oracle):
    model = foolbox.NumPyModel(oracle.labels, (0, 1), "channels_last")
    # These are how its attacks say that they found no start.
    with contextlib.suppress(AssertionError, ValueError):
        attack.run(model, oracle.x[None].copy(), foolbox.Misclassification(np.array([oracle.label])))


HOP_SKIP_JUMP = {"HopSkipJump, ART": art_hop_skip_jump, "HopSkipJump, Foolbox": foolbox_hop_skip_jump}
WITH_LABELS = {
    "l2": HOP_SKIP_JUMP,
    "linf": HOP_SKIP_JUMP,
    "l1": {"Pointwise": pointwise},
    "l0": {"Pointwise": pointwise},
}
