"""Cutting images into regions, and the value that hides one."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from skimage.segmentation import slic

from subreg_lib.checks import check_choice, check_range
from subreg_lib.models.preprocessing import knows_preprocessing, preprocessing_of
from subreg_lib.shapes import Images, LabelMaps

type Regions = str | Tensor | np.ndarray
type Fill = str | float | Sequence[float] | Tensor
MAX_REGIONS = 1024  # a whole order costs n (n + 1) forward passes


def grid_side(images: Images, grid: int | None) -> int:
    """By default cells of about 32 px, but from 4 to 7 a side."""
    side = min(images.shape[-2:])
    check_range("grid", grid, 2, min(side, int(MAX_REGIONS**0.5)))
    return grid or min(max(round(side / 32), 4), 7, side)


def colours(model: nn.Module, images: Images) -> Images:
    """Images in [0, 1]. With no known statistics, each is stretched to that range."""
    images = images.detach().float()
    if knows_preprocessing(model):
        return preprocessing_of(model).denormalize(images)
    shifted = images - images.amin((1, 2, 3), keepdim=True)
    return shifted / shifted.amax((1, 2, 3), keepdim=True).clamp(min=1e-12)


def label_maps(model: nn.Module, images: Images, regions: Regions, grid: int | None = None) -> LabelMaps:
    """A label map for each image, with the ids the user gave or the segmenter chose."""
    batch, _, height, width = images.shape
    if not isinstance(regions, str):
        maps = torch.as_tensor(regions.copy() if isinstance(regions, np.ndarray) else regions)
        if maps.is_floating_point() or maps.shape not in ((height, width), (batch, height, width)):
            raise ValueError(
                f"A label map must hold integers and have the shape of the model's input, {(height, width)} or "
                f"{(batch, height, width)}; this one is {maps.dtype} {tuple(maps.shape)}."
            )
        return maps.long().to(images.device).expand(batch, -1, -1)
    check_choice("regions", regions, ("grid", "slico"))
    side = grid_side(images, grid)
    if regions == "grid":
        # By pixel centre, which keeps uneven cells as symmetric as they can be.
        row, column = ((2 * torch.arange(n, device=images.device) + 1) * side // (2 * n) for n in (height, width))
        return (row[:, None] * side + column).expand(batch, -1, -1)
    pictures = colours(model, images).cpu().numpy()
    segments = [slic(picture, side**2, slic_zero=True, start_label=0, channel_axis=0) for picture in pictures]
    return torch.from_numpy(np.stack(segments)).long().to(images.device)


def renumber(maps: LabelMaps) -> LabelMaps:
    """Ids from 0 without gaps, in their old order."""
    ids, places = (maps if maps.stride(0) else maps[:1]).flatten(1).sort(1)  # an expanded grid is one map
    ranks = (ids.diff(dim=1, prepend=ids[:, :1]) != 0).cumsum(1)
    for highest in torch.stack(ranks[:, -1].aminmax()).tolist():  # the one wait for the device
        check_range("The number of regions", highest + 1, 2, MAX_REGIONS)
    return ranks.scatter(1, places, ranks).expand(len(maps), -1).contiguous().view_as(maps)


def patch_regions(maps: LabelMaps, patch: tuple[int, int]) -> Tensor | None:
    """Each patch's region, (batch, patches), or None if a patch straddles two."""
    high, low = (sign * F.max_pool2d(sign * maps.float(), patch, ceil_mode=True) for sign in (1, -1))
    whole = maps.shape[1] % patch[0] == maps.shape[2] % patch[1] == 0
    return high.long().flatten(1) if whole and torch.equal(high, low) else None


def hidden_pixel(model: nn.Module, images: Images, fill: Fill) -> Tensor:
    """The (channel, 1, 1) value of a hidden pixel in a normalised image."""
    if isinstance(fill, str):
        check_choice("fill", fill, ("black", "mean"))
        if fill == "black":
            preprocessing = preprocessing_of(model)
            fill = [-mean / std for mean, std in zip(preprocessing.mean, preprocessing.std, strict=True)]
        else:
            fill = 0.0
    value = torch.as_tensor(fill, dtype=images.dtype, device=images.device).reshape(-1, 1, 1)
    if len(value) not in (1, images.shape[1]):
        raise ValueError(f"fill has {len(value)} values, but the images have {images.shape[1]} channels.")
    return value
