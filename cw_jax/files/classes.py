"""Class names in the forms that people keep them, and which output of the model each name stands for."""

import difflib
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from cw_jax.files import paths

ClassesLike = Iterable[str] | Mapping[str, int] | Mapping[int, str] | Mapping[str, str] | str | os.PathLike[str]

SEPARATOR = r"(?:\s*[:,;=]\s*|[.)]?\s+)"
NUMBERED_LINE = re.compile(rf"([0-9]+){SEPARATOR}(\S.*)")
LINE_WITH_ID = re.compile(rf"([A-Za-z]+[0-9]{{4,}}){SEPARATOR}(\S.*)")  # Such as WordNet's n01440764.


class Classes:
    """The model's classes, in the order of its outputs.

    `found` are the names that the data uses. A list that holds them all is taken as it stands, so that names
    such as "1 star" keep their number.
    """

    def __init__(self, given: ClassesLike, found: Sequence[str] = ()) -> None:
        content = _read(paths.expand(given)) if isinstance(given, str | os.PathLike) else given
        lines = _from_mapping(content) if isinstance(content, Mapping) else _from_sequence(content)
        if not lines:
            raise ValueError("classes is empty.")
        self.names, numbers = lines, [""] * len(lines)
        literal = found and set(map(_folded, found)) <= set(map(_folded, lines))
        if not literal and not isinstance(content, Mapping) and (numbered := _numbered(lines)):
            lines, numbers, self.names = map(list, zip(*numbered, strict=True))
        ids = [""] * len(lines)
        if not literal and (with_ids := _split_all(LINE_WITH_ID, self.names)):
            ids, self.names = map(list, zip(*with_ids, strict=True))
        # From the strictest match to the loosest, so that "crane" prefers the class of that name to "crane, hoist".
        self._exact = _index([line] for line in lines)
        self._whole = _index(map(_folded, forms) for forms in zip(lines, numbers, ids, self.names, strict=True))
        synonyms = _index(map(_folded, name.split(", ")) for name in self.names)
        # In "dog, 0" the number is an index, which the line's position must not overrule.
        self._synonyms = {} if any(map(_is_number, synonyms)) else synonyms

    def matches(self, name: str) -> list[int]:
        """The outputs that this name or id may stand for."""
        return self._exact.get(name) or self._whole.get(_folded(name)) or self._synonyms.get(_folded(name), [])


def class_indices(found: Sequence[str], classes: Classes | None) -> list[int]:
    """The model's output for each of the data's class names, such as the names of its folders."""
    if all(map(_is_number, found)) and not (classes and all(map(classes.matches, found))):
        indices = list(map(int, found))
        if classes and max(indices) >= len(classes.names):
            raise ValueError(
                f"The data has a class {max(indices)}, but classes runs from 0 to {len(classes.names) - 1}."
            )
        return indices
    if classes is None:
        raise ValueError(
            f"The class names ({', '.join(found[:3])}, ...) do not say which of the model's outputs each class is. "
            "Name them 0, 1, 2, ..., or give classes: the names in the order of the model's outputs."
        )
    owners: dict[int, str] = {}
    for name in found:
        if len(matches := classes.matches(name)) > 1:
            raise ValueError(f"The data's class {name!r} must appear once among the classes; it is at {matches}.")
        if not matches:
            close = difflib.get_close_matches(name, classes.names, n=1)
            raise ValueError(
                f"The data's class {name!r} is not among the classes ({', '.join(map(repr, classes.names[:3]))}, ...). "
                + (f"The closest is {close[0]!r}. " if close else "")
                + "Give one class a line, as 'tench', 'n01440764 tench', or '0 tench' with no number left out."
            )
        if (owner := owners.setdefault(matches[0], name)) != name:
            raise ValueError(f"The data's {owner!r} and {name!r} both match the class {classes.names[matches[0]]!r}.")
    return list(owners)


def _read(path: Path) -> Iterable[object]:
    if not path.exists():
        raise paths.not_found(path, "classes takes a file, a list or a dict.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if path.suffix.lower() == ".json":
        try:
            content = json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        return content.get("id2label", content) if isinstance(content, dict) else content
    lines = [line.strip() for line in text.rstrip().splitlines()]
    # Where lines carry their numbers, an empty one moves no class.
    if not lines or ("" in lines and not _numbered(list(filter(None, lines)))):
        raise ValueError(f"Line {[*lines, ''].index('') + 1} of {path} is empty, but each line names the next class.")
    return list(filter(None, lines))


def _from_sequence(names: Iterable[object]) -> list[str]:
    if isinstance(names, set | frozenset) or not isinstance(names, Iterable) or getattr(names, "ndim", 1) != 1:
        raise TypeError(
            f"classes must be a flat list in the order of the outputs, a dict or a file; got {names!r:.80}."
        )
    return list(map(_text, names))


def _from_mapping(mapping: Mapping) -> list[str]:
    """Reads name to index, or index to name."""
    keys, values = list(mapping), list(mapping.values())
    readings = [
        (indices, [_text(names[at]) for at in np.argsort([int(index) for index in indices])])
        for indices, names in ((keys, values), (values, keys))
        if set(map(_text, indices)) == set(map(str, range(len(mapping))))
    ]
    if not readings:
        raise ValueError(f"The keys or the values of classes must be each of 0 to {len(mapping) - 1}, once.")
    if readings[0][1] != readings[-1][1]:
        # Both sides are numbers, as for folders named 0, 1, 10, 2. The side that is text holds the names.
        readings = [(indices, names) for indices, names in readings if not isinstance(indices[0], str)]
        if len(readings) != 1:
            raise ValueError("Either the keys or the values of classes could be the indices. Give a list of names.")
    return readings[0][1]


def _numbered(lines: list[str]) -> list[tuple[str, str, str]] | None:
    """Each line with its number and name, in order, if the numbers count from 0 or 1. A header may stand first."""
    for body, firsts in ((lines, (0, 1)), (lines[1:], (0,))):
        parts = _split_all(NUMBERED_LINE, body)
        numbers = sorted(int(number) for number, _ in parts)
        if parts and any(numbers == list(range(first, first + len(body))) for first in firsts):
            return sorted(((line, *part) for line, part in zip(body, parts, strict=True)), key=lambda row: int(row[1]))
    return None


def _split_all(pattern: re.Pattern[str], lines: list[str]) -> list[tuple[str, str]]:
    """Each line's prefix and the rest, or nothing unless all have such a prefix."""
    parts = [(match[1], match[2].strip('"')) for line in lines if (match := pattern.fullmatch(line.strip()))]
    return parts if len(parts) == len(lines) else []


def _index(forms_by_class: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    classes = defaultdict(list)
    for index, forms in enumerate(forms_by_class):
        for form in set(forms) - {""}:
            classes[form].append(index)
    return classes


def _text(name: object) -> str:
    if isinstance(name, list | tuple):  # Keras keeps ["n01440764", "tench"].
        return " ".join(map(_text, name))
    return name.decode() if isinstance(name, bytes) else str(name)


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def _folded(name: str) -> str:
    # macOS stores accents decomposed, and people vary case, spacing and leading zeros.
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
    return str(int(name)) if _is_number(name) else name
