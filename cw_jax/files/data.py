"""`cw.load_data`: labelled inputs from arrays, a table, a folder of images, or TensorFlow Datasets."""

import os

from cw_jax.core.arguments import require_count
from cw_jax.files import paths
from cw_jax.files.classes import Classes, ClassesLike
from cw_jax.files.dataset import DEFAULT_SPLIT, Dataset
from cw_jax.files.folders import load_folder
from cw_jax.files.images import Size
from cw_jax.files.npz import load_npy, load_npz
from cw_jax.files.tables import load_table
from cw_jax.files.tfds import load_tfds


def load_data(
    source: str | os.PathLike[str],
    *,
    split: str = DEFAULT_SPLIT,
    count: int | None = None,
    size: Size = None,
    classes: ClassesLike | None = None,
    labels: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Read a data set.

    Args:
        source: An .npz, .npy or .csv file; a folder of images, with a subfolder for each class or with labels.csv; or a
            TensorFlow Datasets name.
        split: Of a TensorFlow Dataset, or of an .npz with arrays such as x_test and y_test.
        count: Take only this many inputs: the first, or a fixed sample of all classes if the data is ordered by class.
        size: Scale and centre-crop the images of a folder or TensorFlow Dataset to this square. Or a function from
            a Pillow image to the one to use.
        classes: Class names in the order of the model's outputs, a dict between names and indices, or a file with
            either: JSON, or UTF-8 text with a line such as "tench", "0 tench" or "n01440764 tench" for each class.
        labels: Where they are, if not in the usual place: for a folder, a CSV file of file names and labels; for an
            .npy file, another; for a table, the column's name.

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
        if value is not None and not callable(value):
            require_count(name, value)
    path = paths.expand(source)
    is_table, label_path = path.suffix.lower() in (".csv", ".tsv"), None if labels is None else paths.expand(labels)
    if label_path and not is_table and not label_path.is_file():
        raise paths.not_found(label_path)
    if path.is_dir():
        if split not in (DEFAULT_SPLIT, path.resolve().name):
            raise ValueError(f"A folder has no splits. Give the folder that holds the classes of {split!r}.")
        return load_folder(path, label_path, count, size, classes)
    if labels is not None and not is_table and path.suffix.lower() != ".npy":
        raise ValueError(f"labels applies to a folder, a table or an .npy file; {source} has its own.")
    if path.is_file():
        if size is not None:
            raise ValueError("size applies to image folders and TensorFlow Datasets; arrays are used as they are.")
        if split != DEFAULT_SPLIT and (is_table or label_path):
            raise ValueError(f"{path} has no splits. Give the file that holds {split!r}.")
        if is_table:
            return load_table(path, None if labels is None else str(labels), count, classes)
        data = load_npy(path, label_path, count) if path.suffix.lower() == ".npy" else load_npz(path, split, count)
        return data._replace(class_names=None if classes is None else Classes(classes).names)
    mistyped_subfolder = len(path.parts) > 1 and paths.near_match(path)
    if isinstance(source, os.PathLike) or is_table or path.suffix.lower() in (".npz", ".npy") or mistyped_subfolder:
        raise paths.not_found(path)
    return load_tfds(source, split, count, size, classes)
