"""A transform is a value that moves an image, a label map, boxes and a heat map, and back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from torchvision.ops import masks_to_boxes

from subreg_lib.checks import check_choice
from subreg_lib.shapes import Images, LabelMaps, Maps

type Function = Callable[[Tensor], Tensor]  # of (batch, channel, height, width), keeping that shape


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Transform:
    """`move` rearranges pixels, `undo` puts them back, and `recolour` changes their values, in images only.

    Label maps, boxes and heat maps follow from `move`, so one function is a whole transform:

        upside_down = Transform("upside_down", lambda x: x.flip(-2))
        darker = Transform("darker", recolour=lambda x: x - 0.5)
        lean = Transform.affine("lean", degrees=-20)
    """

    name: str
    move: Function = _unchanged
    undo: Function | None = None
    recolour: Function = _unchanged

    @classmethod
    def affine(
        cls, name: str, *, zoom: float = 1, degrees: float = 0, shift: tuple[float, float] = (0, 0)
    ) -> Transform:
        """Zoom and turn anticlockwise about the centre, then shift right and down by shares of the sides."""
        move = partial(_affine, zoom=zoom, degrees=degrees, shift=shift)
        return cls(name, move, partial(move, backwards=True))

    @property
    def back(self) -> Transform:
        """The opposite move. What left the frame does not return."""
        if self.undo is None and self.move is not _unchanged:
            raise ValueError(f"The transform {self.name!r} cannot be moved back. Give it undo=.")
        return Transform(self.name, self.undo or _unchanged, self.move)

    def __call__(self, images: Images) -> Images:
        moved = self.recolour(self.move(images.clone()))  # a user's function may work in place
        if moved.shape != images.shape:
            raise ValueError(f"The transform {self.name!r} must keep the shape {tuple(images.shape)}: {moved.shape}.")
        return moved

    def heat(self, maps: Maps) -> Maps:
        self._sources(maps.shape[-2:])
        return self.move(maps[:, None].clone())[:, 0]

    def labels(self, maps: LabelMaps) -> LabelMaps:
        """Region ids and masks cannot be blended, so each pixel takes that of its nearest source."""
        y, x = self._sources(maps.shape[-2:]).to(maps.device)
        return maps[..., y, x]

    def boxes(self, boxes: Tensor, size: Sequence[int]) -> Tensor:
        """The upright (x0, y0, x1, y1) boxes around the moved ones, to the pixel. Those that left the frame go."""
        y, x = self._sources(size) + 0.5
        x0, y0, x1, y1 = boxes.cpu().T[..., None, None]
        masks = (x0 <= x) & (x < x1) & (y0 <= y) & (y < y1)
        return masks_to_boxes(masks[masks.any((1, 2))]) + torch.tensor([0, 0, 1, 1])

    def _sources(self, size: Sequence[int]) -> Tensor:
        """(2, height, width): the row and column that each pixel comes from, found by moving a picture of those."""
        y, x = torch.meshgrid(*(torch.arange(float(side)) for side in size), indexing="ij")
        # The constant third channel tells how much of a pixel is padding, and whether values were changed.
        moved, again = (self.move(torch.stack([y, x, torch.full_like(x, 3)])[None])[0] / 3 for _ in range(2))
        if moved.shape[1:] != x.shape or abs(moved[2].max() - 1) > 1e-3 or not torch.equal(moved, again):
            raise ValueError(
                f"The transform {self.name!r} must move pixels within the frame, in the same way each time. "
                "To change their colours, use sr.Transform(name, recolour=function)."
            )
        sources = (3 * moved[:2] / moved[2].clamp(min=1e-6)).round().long()
        return sources.clamp(min=0).minimum(torch.tensor(size)[:, None, None] - 1)


def warp(x: Tensor, matrices: Tensor, mode: str = "bilinear") -> Tensor:
    """Each image read through its (2, 3) affine matrix, on a grid from -1 to 1. Edges repeat."""
    precise = x.to(torch.promote_types(x.dtype, torch.float32))  # 16-bit coordinates would be off by a pixel
    with torch.autocast(x.device.type, enabled=False):
        grid = F.affine_grid(matrices.to(precise).expand(len(x), 2, 3), list(x.shape), align_corners=False)
        return F.grid_sample(precise, grid, mode, padding_mode="border", align_corners=False).to(x.dtype)


def _affine(x: Tensor, zoom: float, degrees: float, shift: tuple[float, float], backwards: bool = False) -> Tensor:
    cos, sin = (zoom * f(math.radians(degrees)) for f in (math.cos, math.sin))
    aspect = x.shape[-2] / x.shape[-1]  # the grid runs from -1 to 1 along both sides
    matrix = torch.tensor([[cos, sin * aspect, 2 * shift[0]], [-sin / aspect, cos, 2 * shift[1]], [0, 0, 1.0]])
    return warp(x, (matrix if backwards else matrix.inverse())[:2])


def _mirror(x: Tensor) -> Tensor:
    return x.flip(-1)


def _turn(x: Tensor, quarters: int) -> Tensor:
    """Anticlockwise, and stretched back to the input's shape if that is not square."""
    return F.interpolate(x.rot90(quarters, (-2, -1)), x.shape[-2:], mode="bilinear")


FLIP = Transform("flip", _mirror, _mirror)
TRANSFORMS = {
    "flip": FLIP,
    "shift": Transform.affine("shift", shift=(0.055, 0.055)),  # off the patch grid
    "zoom": Transform.affine("zoom", zoom=1.15),
    "tilt": Transform.affine("tilt", degrees=12),
    "rotate": Transform("rotate", partial(_turn, quarters=1), partial(_turn, quarters=-1)),
}
MEASURED = tuple(TRANSFORMS[name] for name in ("flip", "shift", "zoom", "tilt"))  # in our own study
PAPER_B = (FLIP, TRANSFORMS["rotate"], Transform.affine("zoom", zoom=1.25))  # those of its Figure 1

type Transforms = Sequence[str | Transform | Function]


def as_transforms(given: Transforms | str | Transform) -> tuple[Transform, ...]:
    """Each is a name from TRANSFORMS, a Transform, or the function that moves the pixels."""
    found = []
    for one in [given] if isinstance(given, str | Transform) else given:
        if not callable(one):
            check_choice("transform", one, TRANSFORMS)
            one = TRANSFORMS[one]
        found.append(one if isinstance(one, Transform) else Transform(getattr(one, "__name__", "own").strip("<>"), one))
    names = [transform.name for transform in found]
    if not names or len({"mean", "quarter", *names}) < len(names) + 2:  # columns are named after them
        raise ValueError(f"Give one or more transforms, with different names other than mean and quarter: {names}.")
    return tuple(found)
