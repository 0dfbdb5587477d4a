"""Choosing `count` rows that stand for a whole data set."""

import numpy as np

NEGLIGIBLE_CHANCE = 1e-6


def sample_rows(labels: np.ndarray, count: int) -> np.ndarray:
    """Ascending row numbers: the first rows of mixed data, and a stratified sample of data ordered by class."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if count >= len(labels) or not (_grouped(classes, sizes) or _start_lacks_a_class(classes[:count], sizes)):
        return np.arange(min(count, len(labels)))
    # RandomState's stream is the same in every NumPy version.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    # How far through its class each row is. Taking the lowest gives every class one row, and then its share.
    progress = np.empty(len(labels))
    progress[by_class] = np.concatenate([np.arange(size) / size for size in sizes])
    return np.sort(shuffled[np.argsort(progress[shuffled], kind="stable")[:count]])


def _grouped(classes: np.ndarray, sizes: np.ndarray) -> bool:
    """Each class lies in one run, or the class changes from row to row far less often than after a shuffle."""
    changes, total = np.count_nonzero(np.diff(classes)), len(classes)
    changes_if_shuffled = total - np.sum(sizes**2) / total
    return bool(1 < len(sizes) < total and (changes == len(sizes) - 1 or changes < changes_if_shuffled / 2))


def _start_lacks_a_class(start: np.ndarray, sizes: np.ndarray) -> bool:
    """A class is absent from the first rows, and chance does not explain it."""
    absent_shares = np.delete(sizes, start) / sizes.sum()
    return bool(np.any(len(sizes) * (1 - absent_shares) ** len(start) < NEGLIGIBLE_CHANCE))
