"""`cw.load`: whatever this or an earlier release saved."""

import os
from typing import Any

from cw_jax.files import paths, results


def load(path: str | os.PathLike[str]) -> Any:
    """Read a result or an evaluation that this or any earlier release saved.

    Args:
        path: A file from `cw.save`, from a report or from a checkpoint; or the folder of a report.

    Returns:
        For a file, the `Result` with its `record`. For a folder, the `Evaluation`.

    Example:
        >>> result = cw.run(cw.attacks.minimal("l2", passes=100), lambda x: 2 * x, np.float32([[0.7, 0.3]]))
        >>> cw.save("result.npz", result)
        >>> cw.load("result.npz").record.attack
        "minimal('l2', passes=100)"
    """
    if not (path := paths.expand(path)).exists():
        raise paths.not_found(path)
    if not path.is_dir():
        return results.read(path)[0]
    # These need tabulate, which is slow to import.
    from cw_jax.evaluation.evaluation import Evaluation
    from cw_jax.evaluation.report import folders

    return Evaluation(**vars(folders.read(path)))
