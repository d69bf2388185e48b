"""Picture files, as a viewer shows them."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from subreg_lib.data.annotations import Box, Frame

# Pillow needs a plug-in for HEIC. Without it such a file is named as unreadable, not passed over.
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif", ".heic", ".heif")
# The EXIF orientations that swap the axes, and whether x and y are then mirrored.
TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def as_viewed(picture: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip these at 255
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with Image.open(Path(path).expanduser()) as picture:
            orientation = picture.getexif().get(ExifTags.Base.Orientation)
            viewed = as_viewed(picture)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image at {path}.") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from None
    viewed.info["stored_orientation"] = orientation
    return viewed


def place_boxes(boxes: Sequence[Box], frame: Frame, picture: Image.Image) -> Tensor:
    """(count, 4) boxes in the pixels of the upright picture, from those of the frame they were drawn on."""
    corners = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 2, 2)
    if frame is not None:
        turn = TURNS.get(picture.info.get("stored_orientation", 1))
        if turn and (frame[0] - frame[1]) * (picture.width - picture.height) < 0:  # drawn by a tool that ignores EXIF
            corners, frame = corners.flip(2), frame[::-1]
            corners = torch.where(torch.tensor(turn), torch.tensor(frame) - corners.flip(1), corners)
        corners = corners * torch.tensor([picture.width / frame[0], picture.height / frame[1]])
    return corners.flatten(1)


def image_names(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[str]:
    """The pictures at any depth below a folder, as relative paths, without hidden files and folders."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        names += [prefix + name for name in files if name.lower().endswith(suffixes) and not name.startswith(".")]
    return sorted(names)
