"""A picture's patch: the cells that the search picks first."""

import torch
from torch import Tensor

from subreg_lib.attribution.search import Search, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Labels

GRID, PICKS = 4, 2


def first_picks(net: Classifier, images: Images, targets: Labels) -> Tensor:
    """(image, 1, height, width): True on each image's patch."""
    search = Search(grid=GRID, weights=(1, 0, 0), threshold=0, early_stop=True)
    cells = search.cut(net.model, images)
    views = Views(net, images, targets, cells, search.fill)
    paths = greedy_search(views, search, min_area=(PICKS - 0.5) / GRID**2, deletion=False)
    picks = torch.tensor([path.order[:PICKS].tolist() for path in paths], device=cells.device)
    return (cells[:, None] == picks[..., None, None]).any(1, keepdim=True)
