"""Labelled inputs from TensorFlow Datasets."""

import os
import re

import numpy as np
import platformdirs
from PIL import Image

from cw_jax.files import images, paths
from cw_jax.files.classes import Classes, ClassesLike, class_indices
from cw_jax.files.dataset import Dataset, require_room
from cw_jax.files.sampling import sample_rows

NAME = re.compile(r"(?P<namespace>\w{2,}:(?=[A-Za-z]))?(?P<dataset>[A-Za-z]\w*)([/:].+)?")


def load_tfds(name: str, split: str, count: int | None, size: images.Size, given: ClassesLike | None) -> Dataset:
    if not (parts := NAME.fullmatch(name)):
        raise paths.not_found(paths.expand(name))
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        advice = "If it names a TensorFlow Dataset, install cw_jax's tfds extra."
        raise paths.not_found(paths.expand(name), advice) from error
    # Our own folder, because TFDS refuses one that already holds the data set as TFRecords.
    folder = paths.expand(os.environ.get("CW_JAX_DATA_DIR") or platformdirs.user_cache_path("cw_jax") / "tfds")
    # TFDS would search the network for a name that it does not know, such as a mistyped folder.
    known = tfds.list_builders(with_community_datasets=False)
    dataset = tfds.core.naming.camelcase_to_snakecase(parts["dataset"])
    if not (parts["namespace"] or dataset in known or (folder / dataset).is_dir()):
        raise paths.not_found(paths.expand(name), "No TensorFlow Dataset has that name either.")
    builder = tfds.builder(name, data_dir=folder, file_format="array_record")
    if not builder.info.supervised_keys:
        raise ValueError(f"The TensorFlow Dataset {name!r} does not say which features are input and label.")
    input_key, label_key = builder.info.supervised_keys
    class_names, outputs = _match_classes(getattr(builder.info.features[label_key], "names", None), given)
    builder.download_and_prepare()
    source = builder.as_data_source(split)
    rows = list(range(len(source))[:count])
    if builder.info.disable_shuffling and len(rows) < len(source):
        undecoded = builder.as_data_source(split, decoders={input_key: tfds.decode.SkipDecoding()})
        rows = sample_rows(np.array([example[label_key] for example in undecoded]), len(rows)).tolist()
    names = [f"{split}[{row}]" for row in rows]
    labels: list[int] = []

    def read(row: int) -> np.ndarray:
        example = source[row]
        labels.append(outputs[example[label_key]] if outputs else example[label_key])
        return example[input_key]

    if isinstance(builder.info.features[input_key], tfds.features.Image):
        decoded = (Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array) for array in map(read, rows))
        x = images.stack(map(images.to_picture, decoded), names, size)
    else:
        require_room((len(rows), *np.shape(source[0][input_key])))
        x = np.stack(list(map(read, rows)))
    return Dataset(x, np.array(labels, np.int32), class_names, names)


def _match_classes(own: list[str] | None, given: ClassesLike | None) -> tuple[list[str] | None, dict[int, int]]:
    """The names to report, and the model's output for each label if the user's classes are in another order."""
    if given is None:
        return own, {}
    classes = Classes(given, own or ())
    if own and any(label not in (classes.matches(name) or [label]) for label, name in enumerate(own)):
        return classes.names, dict(enumerate(class_indices(own, classes)))
    return classes.names, {}
