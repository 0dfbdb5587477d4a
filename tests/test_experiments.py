"""Each experiment at its quick size."""

import importlib

import numpy as np
import pandas as pd
import pytest

import cw_jax as cw
from experiments.paper.nets import Nets

pytestmark = pytest.mark.slow

CLAIMS = {
    "figure2": lambda table: table.success.iloc[0] == 0 and table.success.iloc[-1] == 1,
    "table3": lambda table: table.query("objective == 'f6'").success.eq(1).all() and len(table) == 6,
    "table4": lambda table: table.query("attack == 'minimal l2'").success.eq(1).all(),
    "table5": lambda table: table.success.eq(1).all() and table.distance.idxmin() == 0,
    "table6": lambda table: table.success.tolist() == [1, 1, 1, 0],
    "figure8": lambda table: table.success.eq(1).all() and table["JSMA-F's success"].iloc[-1] == 0,
    "figures9_10": lambda table: table.query("receiver == 'distilled'").targeted.diff().sum() > 0,
    "figures3_7": lambda table: (
        table.success.eq(1).all()
        and table.source.tolist() == ["digits", "black", "white"]
        and table.inputs.tolist() == [1, 1, 1]
    ),
}


@pytest.mark.parametrize("name", CLAIMS)
@pytest.mark.optimised
def test_the_quick_size_shows_the_claim(name, tmp_path):
    script = importlib.import_module(f"experiments.paper.{name}")
    script.main(["--size", "quick", "--out", str(tmp_path), "--nets", str(tmp_path / "nets")])
    assert CLAIMS[name](pd.read_csv(tmp_path / f"{name}.csv"))
    assert (tmp_path / f"{name}.png").exists() == name.startswith("figure")


def test_a_net_is_trained_once_and_kept(tmp_path):
    x, labels = cw.zoo.digits()
    np.savez(tmp_path / "mnist.npz", x_train=np.uint8(np.round(255 * x)), y_train=labels)
    assert cw.zoo.accuracy(Nets(tmp_path, tmp_path).load("mnist-T1"), x, labels) > 0.5
    (tmp_path / "mnist.npz").unlink()
    assert cw.zoo.accuracy(Nets(tmp_path, tmp_path).load("mnist-T1"), x, labels) > 0.5
