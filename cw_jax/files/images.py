"""Images of any format and mode, as uniform 8-bit arrays."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT

from cw_jax.files.dataset import require_room

# Pillow recognises these, but needs another program to decode them.
UNREADABLE_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
FORMATS_WITHOUT_GREY = ("GIF", "QOI", "WEBP")
GREY_TOLERANCE = 1  # Lossy WebP leaves the channels of a grey picture this many levels apart.
NEARLY_WHITE = 240
SIGNED_INTEGERS = (2,)  # TIFF's sample format.
ADVICE = "Convert the images to 8 bits, or give the values that the model expects in an .npz file."

Size = int | Callable[[Image.Image], Image.Image] | None


class Picture(NamedTuple):
    """An image in mode L or RGB."""

    image: Image.Image
    deep_mode: str | None  # The mode it was stored in, if that had more than 8 bits.
    peak: float  # Its largest stored value, if so.


def is_image(path: Path) -> bool:
    """By the suffix if that is an image's, so that a damaged image is an error later, and else by the content."""
    if not path.is_file():
        return False
    if Image.registered_extensions().get(path.suffix.lower()) in _formats():
        return True
    try:
        with Image.open(path, formats=_formats()):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def read(path: Path) -> Picture:
    try:
        with Image.open(path, formats=_formats()) as image:
            return to_picture(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def to_picture(image: Image.Image) -> Picture:
    """Upright, opaque and in 8 bits."""
    # Loading hides both of these: Pillow narrows 16-bit colour to 8 bits, and reads signed bytes as unsigned.
    narrowed = re.search(r"\w+;16[BLN]", str(getattr(image, "tile", "")))
    if image.mode == "L" and getattr(image, "tag_v2", {}).get(SAMPLEFORMAT) == SIGNED_INTEGERS:
        raise ValueError(f"its mode is L with signed values, which does not say what is black and white. {ADVICE}")
    maybe_grey = image.mode in ("P", "PA") or image.format in FORMATS_WITHOUT_GREY
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image, np.float64), _white(image.mode)
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"its mode is {image.mode}, with values from {values.min():g} to {values.max():g}, "
                f"outside 0 (black) to {white} (white). {ADVICE}"
            )
        return Picture(Image.fromarray(np.round(values * 255 / white).astype(np.uint8)), image.mode, values.max())
    opaque = _on_ground(image).convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    if maybe_grey and np.ptp(np.atleast_3d(np.asarray(opaque)), axis=-1).max() <= GREY_TOLERANCE:
        opaque = opaque.convert("L")
    if narrowed:
        return Picture(opaque, narrowed[0], 257.0 * np.asarray(image.convert("RGB")).max())
    return Picture(opaque, None, 0)


def stack(pictures: Iterable[Picture], names: Sequence[str], size: Size) -> np.ndarray:
    """uint8 NHWC, in one channel if every image is grey. With `size`, each is scaled and cropped to that square."""
    arrays: list[np.ndarray] = []
    peaks: dict[str, tuple[float, str]] = {}
    for (image, deep_mode, peak), name in zip(pictures, names, strict=True):
        image = size(image) if callable(size) else image
        width, height = square = (size, size) if size and not callable(size) else image.size
        require_room((len(names), height, width, len(image.getbands())))
        if arrays and arrays[0].shape[:2] != (height, width):
            raise ValueError(
                f"{name} is {width}×{height} but {names[0]} is {arrays[0].shape[1]}×{arrays[0].shape[0]}. "
                "Give size, to scale and crop them all."
            )
        arrays.append(np.atleast_3d(np.asarray(image if image.size == square else ImageOps.fit(image, square))))
        if deep_mode:
            peaks[deep_mode] = max(peaks.get(deep_mode, (0, "")), (peak, name))
    for mode, (peak, name) in peaks.items():
        _require_full_range(mode, peak, name)
    return np.stack(np.broadcast_arrays(*arrays))


def _require_full_range(mode: str, peak: float, name: str) -> None:
    """One dark image proves nothing. If all are dark, they may be 12- or 14-bit data, whose white is unknown."""
    least_share = 1 / 2 if mode == "I" else 1 / 4  # Mode I also holds signed 16-bit data, which ends halfway.
    if 0 < peak < least_share * _white(mode):
        raise ValueError(
            f"The images of mode {mode} would be dark: white is {_white(mode)}, but their largest value is {peak:g}, "
            f"in {name}. They may use a smaller range, such as 12 bits. {ADVICE}"
        )


def _on_ground(image: Image.Image) -> Image.Image:
    """On white, as a page shows it, or on black if the drawing is white and would vanish."""
    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == 255:
        return image
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if alpha.any() and np.asarray(on_white).min() >= NEARLY_WHITE:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return on_white


def _white(mode: str) -> int:
    return 1 if mode == "F" else 65535


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in UNREADABLE_FORMATS]
