"""Data in the forms that other libraries give it."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cw_jax as cw
from cw_jax.files import blocks
from cw_jax.files.arrays import as_arrays
from cw_jax.files.dataset import Dataset
from tests.known import MINIMA, X, assert_close_above, random_linear, run, two_classes

ATTACK = cw.attacks.minimal("l2", passes=100)
PIXELS, LABELS = np.random.default_rng(0).integers(256, size=(5, 2, 4, 3), dtype=np.uint8), np.array([0, 1, 1, 0, 1])
IMAGES = PIXELS / np.float32(255)


def tensors():
    torch = pytest.importorskip("torch")
    return torch.utils.data.TensorDataset(torch.tensor(IMAGES, requires_grad=True), torch.tensor(LABELS))


def hugging_face():
    return pytest.importorskip("datasets").Dataset.from_dict(
        {"img": list(map(Image.fromarray, PIXELS)), "label": LABELS}
    )


FORMS = {
    "a pair": lambda: (IMAGES, LABELS),
    "a generator": lambda: ((IMAGES[at : at + 2], LABELS[at : at + 2]) for at in range(0, 5, 2)),
    "a list of batches": lambda: [(IMAGES[:4], LABELS[:4], "a note"), (IMAGES[4:], LABELS[4:], "")],
    "examples": lambda: list(zip(IMAGES, LABELS, strict=True)),
    "pictures": lambda: zip(map(Image.fromarray, PIXELS), LABELS.tolist(), strict=True),
    "dicts, as TensorFlow Datasets gives": lambda: [{"id": 7, "image": PIXELS, "label": LABELS}],
    "load_data's result": lambda: Dataset(PIXELS, LABELS),
    "PyTorch's Dataset": tensors,
    "DataLoader": lambda: pytest.importorskip("torch").utils.data.DataLoader(tensors(), 2),
    "Hugging Face": hugging_face,
    "Hugging Face, streamed": lambda: hugging_face().to_iterable_dataset(),
    "Hugging Face, batched": lambda: hugging_face().with_format("numpy").iter(2),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("Hugging" in name)) for name in FORMS])
def test_every_form_gives_the_same_arrays(name):
    data, _ = as_arrays(None, FORMS[name](), None, {})
    np.testing.assert_array_equal(data.x, IMAGES, strict=True)
    np.testing.assert_array_equal(data.labels, LABELS)


@pytest.mark.parametrize(
    "x", [IMAGES, IMAGES.tolist(), list(IMAGES), tuple(IMAGES[:2]), [(0.7, 0.3)], [tuple(IMAGES[:2])]]
)
def test_an_array_in_any_form_is_no_stream(x):
    assert as_arrays(None, x, None, {})[0].x is x


def test_eight_bit_images_are_scaled_to_the_bounds_and_turned_for_pytorch():
    data, options = as_arrays(
        pytest.importorskip("torch").nn.Flatten(), Dataset(PIXELS, LABELS), None, {"bounds": (-1, 1)}
    )
    np.testing.assert_allclose(data.x, 2 * IMAGES.transpose(0, 3, 1, 2) - 1, atol=1e-6)
    assert options["levels"] == 256


def test_targets_take_the_place_of_the_datas_labels():
    assert as_arrays(None, (IMAGES, LABELS), None, {"targets": 1})[0].labels is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "no inputs"),
        ([(IMAGES, LABELS), (IMAGES[:, :1], LABELS)], r"Item 1 .* \(1, 4, 3\), but the first"),
        (iter([(IMAGES, LABELS), IMAGES]), "with no labels"),
        ([{"sepal": 1.0, "label": 0}], "hold sepal, label"),
        ({"train": [], "test": []}, "'train', 'test'"),
    ],
)
def test_bad_streams_name_their_cause(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        as_arrays(None, data, None, {})


@pytest.mark.slow
def test_a_table_with_booleans():
    table = pd.DataFrame(X).assign(member=True)
    model = two_classes()
    assert_close_above(run(ATTACK, lambda x: model(x[:, :4]), table).distance, MINIMA["l2"])
    with pytest.raises(TypeError, match="'town'"):
        run(ATTACK, model, table.assign(town="Leeds"))


@pytest.mark.slow
def test_a_table_of_booleans_alone_is_only_flipped():
    result = run(ATTACK, two_classes(), pd.DataFrame([[False, True, False, False]]))
    assert result.x.tolist() == [[1, 1, 0, 0]]


@pytest.mark.slow
def test_a_stream_larger_than_memory_stays_on_disk(monkeypatch, tmp_path):
    model, x = random_linear(0, count=40)
    labels, options = np.argmax(model(x), 1), {"budgets": {"l2": [0.3, 0.6]}, "passes": 100, "progress": False}
    expected = cw.evaluate(model, x, labels, **options)
    monkeypatch.setattr(blocks, "BYTES_IN_MEMORY", 100)
    monkeypatch.setattr(blocks, "VALUES_AT_ONCE", 500)
    evaluation = cw.evaluate(model, zip(np.split(x, 5), np.split(labels, 5), strict=True), **options)
    assert isinstance(evaluation.x, np.memmap) and isinstance(evaluation.results["l2"].x, np.memmap)
    evaluation.save(tmp_path)
    np.testing.assert_array_equal(cw.load(tmp_path).results["l2"].x, expected.results["l2"].x)


@pytest.mark.slow
def test_an_iterator_is_read_once_by_every_call():
    def stream():
        yield X, [0]

    assert_close_above(run(ATTACK, two_classes(), stream()).distance, 0.2)
    assert cw.target_cases(ATTACK, two_classes(), stream(), progress=False).best.success.all()
    assert len(cw.ablate(two_classes(), stream(), attack=ATTACK, confidence=[0, 0.1], progress=False).summary) == 2
    assert len(cw.transfer(two_classes(), two_classes(), stream(), confidences=[0], attack=ATTACK, progress=False)) == 1
