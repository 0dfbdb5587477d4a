"""The `cw-jax` command."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cw_jax as cw
from cw_jax import cli

QUICK = ["evaluate", "--norm", "linf", "--passes", "100", "--quiet"]


@contextlib.contextmanager
def without_root():
    """Root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_the_command_evaluates_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    np.savez("data.npz", x=np.uint8([[128] * 4, [250] * 4]), y=[0, 1])
    command = [*QUICK, "--model", "tests.known:two_classes", "--data", "data.npz", "--out", "report"]
    assert cli.main(command) == 0
    assert cw.load("report/linf.npz").distance[0] == pytest.approx(28 / 255)
    assert cli.main([*command, "--overwrite", "--attack", "deepfool"]) == 0
    assert "DeepFool" in cw.load("report/l2.npz").record.attack
    capsys.readouterr()
    for change, message in (
        ([], "exists"),
        (["--overwrite", "--data", "gone.npz"], "gone.npz"),
        (["--overwrite", "--model", "gone.py:build"], "gone.py: no such file"),
        (["--overwrite", "--model", "x"], "my_module:build"),
    ):
        assert cli.main(command + change) == 1
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1


@pytest.mark.slow
def test_the_bare_command_attacks_the_bundled_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "DEMO_DIGITS", 8)
    Path("cw-jax.png").write_text("mine")
    assert cli.main([]) == 0
    assert "Success 100%" in capsys.readouterr().out
    assert Image.open("cw-jax-2.png").width > 500 and Path("cw-jax.png").read_text() == "mine"


@pytest.mark.slow
def test_paths_at_home_with_warnings_and_output_in_ascii(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    (home / "photos" / "0").mkdir(parents=True)
    Image.new("L", (2, 2), 128).save(home / "photos" / "0" / "a.png")
    (home / "photos" / "0" / "猫.txt").write_text("no image")
    (home / "classes.txt").write_text("café\nthé", "utf-8")
    (home / "model_at_home.py").write_text("from tests.known import two_classes as build")
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    paths = ["--model=~/model_at_home.py:build", "--data=~/photos", "--classes=~/classes.txt", "--checkpoint=~/work"]
    assert cli.main([*QUICK, *paths, "--out=~/é"]) == 0
    output, errors = sys.stdout.buffer.getvalue().decode(), sys.stderr.buffer.getvalue().decode()
    assert "Linf" in output and r"\xe9" in output
    assert errors.startswith("cw-jax: warning: Skipped 1 file") and r"\u732b.txt" in errors and errors.count("\n") == 1
    assert "café" in (home / "é" / "report.html").read_text("utf-8") and any((home / "work").iterdir())
    assert list(tmp_path.iterdir()) == [home]


@pytest.mark.slow
def test_a_process_with_a_pytorch_model_ends_quietly(tmp_path):
    """PyTorch's extensions print pages about leaks if its objects outlive the interpreter."""
    pytest.importorskip("torch")
    (tmp_path / "net.py").write_text("import torch\ntorch.manual_seed(0)\nbuild = lambda: torch.nn.Linear(4, 2).eval()")
    np.savez(tmp_path / "data.npz", x=np.full((2, 4), 0.5, np.float32), y=[0, 1])
    paths = ["--model=net.py:build", "--data=data.npz", "--out=report"]
    command = [sys.executable, "-m", "cw_jax", *QUICK, *paths]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode in (0, cli.WARNED) and "Linf" in done.stdout
    assert done.stderr == ""


def test_a_read_only_folder_is_found_before_the_model_is_built(capsys):
    import cw_jax.evaluation.evaluate  # noqa: F401  Another user may be unable to read the checkout.

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o555)
        with without_root():
            status = cli.main([*QUICK, "--model", "absent:build", "--data", "absent.npz", "--out", folder])
    assert status == 1
    assert capsys.readouterr().err == f"cw-jax: error: Cannot write to the folder {folder}: Permission denied.\n"
