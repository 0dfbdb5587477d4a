"""Models as they come: from Keras, ONNX and the Hugging Face hub; and what is no model."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import cw_jax as cw
from cw_jax import cli
from tests.known import MINIMA, X, assert_close_above, run, two_classes

ATTACK, T = cw.attacks.minimal("l2", passes=100), two_classes()
WEIGHTS, BIAS = map(np.asarray, T.args)


def command(model, data, out, *others):
    status = cli.main(["evaluate", f"--model={model}", f"--data={data}", f"--out={out}", "--quiet", *others])
    assert status in (0, cli.WARNED)
    return cw.load(out)


@pytest.mark.parametrize("wrap", [dict, SimpleNamespace])
def test_outputs_that_hold_logits(wrap):
    assert_close_above(run(ATTACK, lambda x: wrap(hidden=x, logits=T(x)), X).distance, 0.2)


UNUSABLE = {
    "NumPy.*black_box": lambda x: np.asarray(x) @ WEIGHTS,
    "`if`.*jnp.where": lambda x: T(x) if x.sum() > 0 else -T(x),
    "a batch of 32, but not of 1": lambda x: T(x.reshape(32, 4)),
    "a batch of 1, but not of (11|19)": lambda x: T(x.reshape(1, 4)),
    "more than a batch: 'x'": lambda weights, x: x @ weights,
    "tokens": lambda x: jnp.asarray(WEIGHTS)[x].sum(1),
    "must be callable": {"weights": WEIGHTS},
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_what_is_no_model_gets_one_clear_error(message):
    with pytest.raises(TypeError, match=f"{message}.*A model is a PyTorch module"):
        run(ATTACK, UNUSABLE[message], X)


def test_any_other_error_says_what_the_model_was_given():
    with pytest.raises(TypeError, match=r"given float32 of shape \(1, 4\)"):
        run(ATTACK, lambda x: x @ WEIGHTS.T, X)


@pytest.mark.slow
def test_a_module_of_tokens_or_with_two_arguments():
    nn = pytest.importorskip("torch").nn
    for message, module in {"tokens": nn.Embedding(4, 2), "more than a batch": nn.Bilinear(4, 4, 2)}.items():
        with pytest.raises(TypeError, match=message):
            run(ATTACK, module, X)


@pytest.mark.slow
def test_keras_bare_and_from_a_file(tmp_path):
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(2, "softmax")])
    model.set_weights([WEIGHTS, BIAS])
    assert_close_above(run(ATTACK, model, X).distance, 0.2)
    model.save(tmp_path / "net.keras")
    (tmp_path / "rows.csv").write_text("a,b,c,d,label\n0.5,0.5,0.5,0.5,0\n1,1,1,1,1")
    evaluation = command(
        tmp_path / "net.keras", tmp_path / "rows.csv", tmp_path / "report", "--norm=l2", "--passes=100"
    )
    assert_close_above(evaluation.distances["l2"][0], 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["any", 1, 3])
def test_an_onnx_file_is_a_black_box(batch, tmp_path):
    onnx, _ = map(pytest.importorskip, ("onnx", "onnxruntime"))
    make = onnx.helper
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, n]) for name, n in (("x", 4), ("y", 2)))
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in (("w", WEIGHTS), ("b", BIAS))]
    graph = make.make_graph([make.make_node("Gemm", ["x", "w", "b"], ["y"])], "linear", [x], [y], weights)
    onnx.save(make.make_model(graph, ir_version=10, opset_imports=[make.make_opsetid("", 20)]), tmp_path / "net.onnx")
    result = run(cw.attacks.minimal("linf"), cw.load_model(tmp_path / "net.onnx"), X)
    assert_close_above(result.distance, MINIMA["linf"], 0.05)


@pytest.mark.slow
def test_from_a_hub_model_and_a_folder_to_a_report(tmp_path):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    torch.manual_seed(0)
    names = {0: "tabby, tabby cat", 1: "bull mastiff"}
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], id2label=names)
    net = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(
        size={"shortest_edge": 28}, crop_pct=0.7, image_mean=[0.1, 0.5, 0.9]
    )
    for part in (net, processor):
        part.save_pretrained(tmp_path / "net")
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))
    published = net(**processor(photo, return_tensors="pt")).logits[0]
    (folder := tmp_path / "photos" / ("tabby", "bull_mastiff")[published.argmax()]).mkdir(parents=True)
    photo.save(folder / "one.png")

    evaluation = command(f"hf:{tmp_path}/net", folder.parent, tmp_path / "report", "--budget=linf=8/255", "--passes=60")
    assert evaluation.clean_accuracy == 1 and evaluation.class_names == list(names.values())
    assert evaluation.results["linf"].record.framework == "PyTorch, translated to JAX"
    ours = cw.load_model(f"hf:{tmp_path}/net")(torch.tensor(evaluation.x))[0]
    torch.testing.assert_close(ours, published)


@pytest.mark.parametrize(("name", "message"), [("net.pth", "pickle"), ("net.txt", "hf:NAME"), ("gone.onnx", "no such")])
def test_other_files_are_refused(name, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        cw.load_model(name)
