"""Paths as users type them."""

import difflib
import os
from pathlib import Path


def expand(path: str | os.PathLike[str]) -> Path:
    # Path.expanduser raises for a name such as "~draft.npz", which this leaves alone.
    return Path(os.path.expanduser(path))


def near_match(path: Path) -> Path | None:
    """An existing path that is spelled almost like this one."""
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if not (found / part).exists():
            siblings = {sibling.name.casefold(): sibling.name for sibling in found.glob("*")}
            if not (close := difflib.get_close_matches(part.casefold(), siblings, n=1, cutoff=0.7)):
                return None
            part = siblings[close[0]]
        found /= part
    return found if found.exists() else None


def not_found(path: Path, advice: str = "") -> FileNotFoundError:
    suggestion = f" Did you mean {match}?" if (match := near_match(path)) else ""
    return FileNotFoundError(f"{path}: no such file or folder.{suggestion} {advice}".rstrip())
