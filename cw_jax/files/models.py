"""`cw.load_model`: a model from the Hugging Face hub, a Keras file or an ONNX file. None of them holds a pickle."""

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cw_jax.files import paths
from cw_jax.models.batch import Model
from cw_jax.models.black_box import black_box

HUB = "hf:"
PICKLES = (".pt", ".pth", ".pt2", ".bin", ".ckpt", ".pkl", ".pickle", ".joblib")


def load_model(source: str | os.PathLike[str]) -> Any:
    """Open a published or saved model.

    Args:
        source: "hf:" and the name or folder of a Hugging Face image classifier, such as "hf:microsoft/resnet-50"; a
            .keras file; or an .onnx file, which is attacked as a black box.

    Returns:
        A model for any call. One from the hub is a PyTorch module that takes NCHW images in [0, 1]. Give its `crop` and
        `class_names` to `cw.load_data`, as `size` and `classes`.

    Example:
        >>> cw.load_model("net.pt")
        Traceback (most recent call last):
        ValueError: net.pt is a pickle, which can run any code. Load it in a function of your own.
    """
    if isinstance(source, str) and source.startswith(HUB):
        _imported("transformers", "transformers")
        from cw_jax.models.hub import HubModel

        return HubModel(os.path.expanduser(source.removeprefix(HUB)))
    path = paths.expand(source)
    if path.suffix.lower() in PICKLES:
        raise ValueError(f"{path} is a pickle, which can run any code. Load it in a function of your own.")
    if (load := LOADERS.get(path.suffix.lower())) is None:
        raise ValueError(
            f"A model is hf:NAME, a .keras or .onnx file, or on the command line my_module:build; got {str(source)!r}."
        )
    if not path.is_file():
        raise paths.not_found(path)
    return load(path)


def _keras(path: Path) -> Model:
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return _imported("keras", "keras").saving.load_model(path, compile=False, safe_mode=True)


def _onnx(path: Path) -> Model:
    runtime = _imported("onnxruntime", "onnx")
    local = [
        name for name in ("CUDAExecutionProvider", "CPUExecutionProvider") if name in runtime.get_available_providers()
    ]
    session = runtime.InferenceSession(path, providers=local)
    if len(inputs := session.get_inputs()) != 1 or inputs[0].type not in ONNX_TYPES:
        raise ValueError(
            f"{path} must take one tensor of floats; it takes {', '.join(given.type for given in inputs)}."
        )
    (given,), outputs = inputs, session.get_outputs()
    # A converted scikit-learn model gives its labels first, and then its scores.
    output = next((output for output in outputs if output.type in ONNX_TYPES), outputs[0])

    def predict(x: np.ndarray) -> np.ndarray:
        size = given.shape[0] if given.shape and isinstance(given.shape[0], int) else len(x)
        batches: np.ndarray = np.resize(x.astype(ONNX_TYPES[given.type]), (-(-len(x) // size), size, *x.shape[1:]))
        return np.concatenate([session.run([output.name], {given.name: batch})[0] for batch in batches])[: len(x)]

    predict.__name__ = path.name
    return black_box(predict)


def _imported(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This model needs cw_jax's {extra} extra: {error}.") from error


LOADERS = {".keras": _keras, ".onnx": _onnx}
ONNX_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
