"""A forest of stumps on two classes, whose minimal distances can be enumerated."""

from typing import NamedTuple

import numpy as np


class Stumps(NamedTuple):
    features: np.ndarray
    thresholds: np.ndarray
    weights: np.ndarray

    @classmethod
    def random(cls, seed, features, stumps):
        """Most of a feature's stumps vote the same way, but not all."""
        random = np.random.default_rng(seed)
        feature, trend = random.integers(features, size=stumps), random.choice([-0.5, 0.5], features)
        return cls(feature, random.uniform(0.05, 0.95, stumps), random.normal(trend[feature], 0.7))

    def scores(self, x):
        return np.sign(x[:, self.features] - self.thresholds) @ self.weights

    def labels(self, x):
        return self.scores(x) > 0

    def minimum(self, x, norm):
        """Feature by feature, keep each combination of values unless another gains as much at no more cost."""
        score, costs, gains = self.scores(x[None])[0], np.zeros(1), np.zeros(1)
        for feature, value in enumerate(x):
            edges = self.thresholds[self.features == feature]
            points = np.tile(x.astype(float), (len(edges) + 1, 1))
            points[1:, feature] = edges + 1e-9 * np.sign(edges - value)
            gain, change = np.sign(score) * (score - self.scores(points)), np.abs(points[:, feature] - value)
            cost = {"l2": change**2, "l0": change > 0}.get(norm, change)
            costs = (np.maximum if norm == "linf" else np.add).outer(costs, cost).ravel()
            gains = np.add.outer(gains, gain).ravel()
            order = np.lexsort((-gains, costs))
            kept = order[np.diff(np.maximum.accumulate(gains[order]), prepend=-np.inf) > 0]
            costs, gains = costs[kept], gains[kept]
        return costs[gains > abs(score)].min(initial=np.inf) ** (0.5 if norm == "l2" else 1)
