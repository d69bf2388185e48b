"""Picture files, as a viewer shows them."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from subreg_lib.data.annotations import Box, Frame
from subreg_lib.data.files import file_names

# These are documents, data, icons or backups.
NOT_PICTURES = {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".ico", ".icns", ".bak", ".xml", ".txt", ".json"}
# Without a plug-in for Pillow such a file is named as unreadable, not passed over.
NEED_PLUGINS = {".heic", ".heif", ".jxl", ".dcm", ".exr"}
MAX_PIXELS, MAX_ASPECT = 250_000_000, 100
FULL_SIZE_PIXELS = 80_000_000  # a larger JPEG is decoded at a quarter of its width and height
WHITES = (255, 1023, 4095, 16383, 65535)  # of 8, 10, 12, 14 and 16 bits
_LIMIT_LOCK = threading.Lock()
# The EXIF orientations that swap the axes, and whether x and y are then mirrored.
TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def _to_8_bits(values: np.ndarray, inverted: bool) -> Image.Image:
    """Zero is black, and white is the top of the narrowest usual range that holds the values."""
    low, high, floats = values.min(), values.max(), values.dtype.kind == "f"
    # Floats a little over 1 could be bright ones out of 1 or dark ones out of 255.
    if not 0 <= low <= high <= WHITES[-1] or (floats and 1 < high < 32):
        raise ValueError(f"The picture's values run from {low:g} to {high:g}, so white is unclear. Save it in 8 bits.")
    white = 1 if floats and high <= 1 else next(top for top in WHITES if high <= top)
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    return Image.fromarray(255 - grey if inverted else grey)


def as_viewed(picture: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white."""
    width, height = picture.size
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height) or width * height > MAX_PIXELS:
        raise ValueError(
            f"A picture of {width}x{height} pixels is too thin or too large: the limits are an aspect ratio of "
            f"{MAX_ASPECT} to 1 and {MAX_PIXELS // 10**6} megapixels."
        )
    inverted = getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    top_bytes_only = re.search(r";16[BLN]|65535\)", str([tile.args for tile in getattr(picture, "tile", ())]))
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        picture = _to_8_bits(np.asarray(picture), inverted)
    elif top_bytes_only and np.asarray(picture.convert("RGB")).max() < 64:  # all that Pillow keeps of 16-bit colour
        raise ValueError("The picture's colours use at most 14 of its 16 bits, and would be dark. Save it in 8 bits.")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _open(path: Path) -> Image.Image:
    """Pillow's size limit is global and below a phone's photographs, so it is lifted while the header is read."""
    with _LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with _open(Path(path).expanduser()) as picture:
            orientation, (width, height) = picture.getexif().get(ExifTags.Base.Orientation), picture.size
            if width * height > FULL_SIZE_PIXELS:
                picture.draft(None, (width // 4, height // 4))
            reduction = width / picture.width
            viewed = as_viewed(picture)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image at {path}.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from None
    viewed.info |= {"stored_orientation": orientation, "reduction": reduction}
    return viewed


def place_boxes(boxes: Sequence[Box], frame: Frame, picture: Image.Image) -> Tensor:
    """(count, 4) boxes in the pixels of the upright picture, from those of the frame they were drawn on."""
    corners = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 2, 2)
    if frame is None:
        corners = corners / picture.info.get("reduction", 1)
    else:
        turn = TURNS.get(picture.info.get("stored_orientation", 1))
        if turn and (frame[0] - frame[1]) * (picture.width - picture.height) < 0:  # drawn by a tool that ignores EXIF
            corners, frame = corners.flip(2), frame[::-1]
            corners = torch.where(torch.tensor(turn), torch.tensor(frame) - corners.flip(1), corners)
        corners = corners * torch.tensor([picture.width / frame[0], picture.height / frame[1]])
    return corners.flatten(1)


def image_names(folder: Path, names: list[str] | None = None) -> list[str]:
    """The pictures among a folder's files: told by their suffix or, if that is unknown, by their first bytes."""
    known = NEED_PLUGINS | {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}

    def is_picture(name: str) -> bool:
        if (suffix := os.path.splitext(name)[1].lower()) in NOT_PICTURES or suffix in known:
            return suffix not in NOT_PICTURES
        with suppress(OSError, ValueError), _open(folder / name) as picture:
            return picture.format in ("JPEG", "MPO", "PNG", "WEBP", "GIF", "BMP", "TIFF")
        return False

    return list(filter(is_picture, names or file_names(folder)))
