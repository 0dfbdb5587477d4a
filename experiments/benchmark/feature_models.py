"""One small model and call for each feature. No setting was tuned on these, and most have random weights."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cw_jax as cw
from experiments.benchmark.timing_models import mlp

COUNT = 100
COLUMNS = {"bounds": (0, [200_000, 40, *[1] * 18]), "levels": [0, 41, *[2] * 6, *[0] * 12], "one_hot": [range(2, 8)]}
PER_INPUT = ("context", "start")


class Case(NamedTuple):
    build: object  # A function of this module or its like, which the command can import.
    x: np.ndarray
    options: dict = {}
    flags: list | None = []  # For the command. None if it cannot say these options.
    passes: int = 100


def pytorch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    features = nn.Conv2d(1, 24, 5, 2), nn.GroupNorm(4, 24), nn.SiLU(), nn.Conv2d(24, 48, 3, 2), nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(1200, 10)).eval()


def called_back():
    return cw.models.from_torch(pytorch(), translate=False)


def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv2D(24, 5, 2, activation="relu"), keras.layers.AveragePooling2D(2), keras.layers.Flatten()
    return keras.Sequential([keras.Input((28, 28, 1)), *layers, keras.layers.Dense(10, activation="softmax")])


def black_box():
    from sklearn.ensemble import HistGradientBoostingClassifier

    x = _rows()
    trees = HistGradientBoostingClassifier(max_iter=30, min_samples_leaf=5).fit(x[:, 8:], x[:, 8:11].argmax(1))
    return cw.models.black_box(trees.predict_proba)


def rounding():
    net = mlp()
    return lambda x: net(jnp.round(8 * x) / 8)


def pixels():
    first, second = _weights((3, 3, 1, 12), (3, 3, 12, 4))
    layout = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    convolve = jax.lax.conv_general_dilated
    return lambda x: convolve(jax.nn.relu(convolve(x - 0.5, first, **layout)), second, **layout)


def table():
    first, second = _weights((20, 64), (64, 2))
    return lambda x: jax.nn.relu((x / np.float32(COLUMNS["bounds"][1]) - 0.5) @ first) @ second


def padded():
    first, second = _weights((28, 64), (64, 10))

    def model(x, length):
        return jnp.mean(jax.nn.relu(x[..., 0] @ first), 1, where=(jnp.arange(28) < length[:, None])[..., None]) @ second

    return model


def cases():
    digits = cw.zoo.digits(COUNT)[0]
    return {
        "pytorch": Case(pytorch, digits.transpose(0, 3, 1, 2)),
        "called back": Case(called_back, digits.transpose(0, 3, 1, 2)),
        "keras": Case(keras, digits),
        "black box": Case(black_box, _rows()[:, 8:], passes=1000),
        "rounding": Case(rounding, digits),
        "top-k": Case(mlp, digits, {"goal": cw.goals.top_k(3)}, ["--top-k", 3]),
        "tags": Case(mlp, digits, {"goal": cw.goals.multilabel()}, None),
        "segmentation": Case(pixels, digits, {"goal": cw.goals.segmentation(0.9)}, None),
        "table": Case(table, _rows(), COLUMNS | {"weights": [1e-5, 0.05, *[1] * 18]}, None),
        "context": Case(padded, digits, {"context": 14 + np.arange(COUNT) % 14}, None),
        "start": Case(mlp, digits, {"start": np.roll(digits, 1, 0)}, None),
        "history": Case(mlp, digits, {"history": True}, ["--history"]),
    }


def _weights(*shapes):
    random = np.random.default_rng(0)
    return [np.float32(random.normal(0, np.prod(shape[:-1]) ** -0.5, shape)) for shape in shapes]


def _rows():
    random = np.random.default_rng(0)
    income, years, region = random.uniform(0, 2e5, COUNT), random.integers(0, 41, COUNT), random.integers(0, 6, COUNT)
    return np.float32(np.c_[income, years, np.eye(6)[region], random.random((COUNT, 12))])
