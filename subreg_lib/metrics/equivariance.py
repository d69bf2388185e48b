"""Whether a map moves with its image (paper B, Figure 1)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.shapes import Maps


def correlations(a: Maps, b: Maps) -> Tensor:
    """Pearson's r between each map of `a` and each of `b`, all in [0, 1]; NaN where one is flat, rounding aside."""

    def standardised(maps: Maps) -> Tensor:
        flat = maps.flatten(1).double()
        return F.normalize(flat - flat.mean(1, keepdim=True)).where(flat.std(1, keepdim=True) > 1e-6, torch.nan)

    return standardised(a) @ standardised(b).T
