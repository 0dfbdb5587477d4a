"""`cw.load_data`: labelled inputs from an .npz file, a folder of images, or TensorFlow Datasets."""

import os

from cw_jax.core.arguments import require_count
from cw_jax.files import paths
from cw_jax.files.classes import Classes, ClassesLike
from cw_jax.files.dataset import DEFAULT_SPLIT, Dataset
from cw_jax.files.folders import load_folder
from cw_jax.files.npz import load_npz
from cw_jax.files.tfds import load_tfds


def load_data(
    source: str | os.PathLike[str],
    *,
    split: str = DEFAULT_SPLIT,
    count: int | None = None,
    size: int | None = None,
    classes: ClassesLike | None = None,
) -> Dataset:
    """Read a data set.

    Args:
        source: An .npz file, a folder with one subfolder of images for each class, or a TensorFlow Datasets name.
        split: Of a TensorFlow Dataset, or of an .npz with arrays such as x_test and y_test.
        count: Take only this many inputs: the first, or a fixed sample of all classes if the data is ordered by class.
        size: Scale and centre-crop the images of a folder or TensorFlow Dataset to this square.
        classes: Class names in the order of the model's outputs, a dict between names and indices, or a file with
            either: JSON, or UTF-8 text with a line such as "tench", "0 tench" or "n01440764 tench" for each class.

    Returns:
        A named tuple of `x`, `labels`, `class_names` and `names` (one for each input); the last two may be None.
        Images are uint8 NHWC, and arrays are as stored.

    Example:
        >>> np.savez("sorted.npz", x=np.zeros((6, 4)), y=[0, 0, 0, 1, 1, 1])
        >>> data = cw.load_data("sorted.npz", count=2, classes={"dog": 1, "cat": 0})
        >>> data.x.shape, data.labels.tolist(), data.class_names
        ((2, 4), [0, 1], ['cat', 'dog'])
    """
    for name, value in (("count", count), ("size", size)):
        if value is not None:
            require_count(name, value)
    path = paths.expand(source)
    if path.is_dir():
        if split not in (DEFAULT_SPLIT, path.resolve().name):
            raise ValueError(f"A folder has no splits. Give the folder that holds the classes of {split!r}.")
        return load_folder(path, count, size, classes)
    if path.is_file():
        if size is not None:
            raise ValueError("size applies to image folders and TensorFlow Datasets; arrays are used as they are.")
        class_names = None if classes is None else Classes(classes).names
        return load_npz(path, split, count)._replace(class_names=class_names)
    mistyped_subfolder = len(path.parts) > 1 and paths.near_match(path)
    if isinstance(source, os.PathLike) or path.suffix.lower() == ".npz" or mistyped_subfolder:
        raise paths.not_found(path)
    return load_tfds(source, split, count, size, classes)
