"""The one way from a batch to its maps, which `explain` and `evaluate` share."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from subreg_lib.attribution.cam import or_predicted, peak_to_one
from subreg_lib.attribution.dense import EXPLAINERS, MapFunction, dense_maps, options_of
from subreg_lib.attribution.paths import SearchPath, heatmaps
from subreg_lib.attribution.regions import grid_side
from subreg_lib.attribution.search import Search, greedy_search
from subreg_lib.attribution.smoothing import MAX_COPIES, search_maps, smoothed
from subreg_lib.attribution.views import Views
from subreg_lib.checks import check_choice
from subreg_lib.config import Config
from subreg_lib.models.runtime import Classifier, resolve_precision
from subreg_lib.shapes import Images, LabelMaps, Labels, Logits, Maps, Scores

SEARCH = "smdl"  # the submodular search, under the name that its authors' code gave it


class Attribution(NamedTuple):
    maps: Maps  # float32 in [0, 1], on the CPU
    targets: Labels
    logits: Logits | None  # where they were needed, or came for free
    regions: LabelMaps | None  # these two are a search's
    paths: list[SearchPath]
    agreement: Scores | None = None  # of a smoothed map's two halves


@dataclass(frozen=True)
class Explainer:
    """A method with all its settings."""

    method: str | MapFunction
    search: Search
    precision: str
    smooth: int  # how many moved copies to average over; 0 for none
    options: dict[str, Any]  # a dense method's own keywords

    @classmethod
    def of(
        cls,
        model: nn.Module,
        method: str | MapFunction,
        config: Config | None,
        usual: str = "exact",
        /,
        **settings: Any,
    ) -> Explainer:
        """From a user's keywords. Those that are left out come from `config`; with none, the search is the `usual`."""
        if (smooth := settings.pop("smooth", None) or 0) and not (
            isinstance(smooth, int) and 2 <= smooth <= MAX_COPIES
        ):
            raise ValueError(f"smooth is a number of copies, from 2 to {MAX_COPIES}, not {smooth!r}.")
        # A mean forgives each copy's small errors, so smoothing drafts.
        config = config or Config(test_search="draft" if smooth else usual)
        search, precision = settings.pop("search", config.test_search), settings.pop("precision", config.precision)
        own = {field.name: settings.pop(field.name) for field in fields(Search) if field.name in settings}
        search = Search.of(search, **own if isinstance(search, Search) else config.search_fields | own)

        if not callable(method):
            check_choice("method", method, [SEARCH, *EXPLAINERS])
        allowed = options_of(method) if isinstance(method, str) and method != SEARCH else []
        for name in settings.keys() - set(allowed):
            own_options = ", ".join(allowed) or "none"
            raise ValueError(f"Unknown option {name!r} for method {method!r}, whose own are: {own_options}.")
        # Grad-CAM++ divides by a sum that nearly cancels, so in 16 bits its maps are noise.
        if (method, precision) == ("gradcam++", "auto") and resolve_precision(model, precision) != "float64":
            precision = "float32"
        if smooth and method == SEARCH and not isinstance(search.regions, str):
            raise ValueError("smooth= cuts each moved copy afresh, so it cannot take a label map of your own.")
        if smooth:  # each copy's search has a stop of its own
            search = replace(search, early_stop=False)
        return cls(method, search, precision, smooth, settings)

    @property
    def name(self) -> str:
        return self.method if isinstance(self.method, str) else getattr(self.method, "__name__", "own")

    @property
    def searches(self) -> bool:
        """Whether the result is one search's path. A smoothed search gives a dense map."""
        return self.method == SEARCH and not self.smooth

    def __call__(
        self, net: Classifier, images: Images, targets: Labels | None = None, regions: LabelMaps | None = None
    ) -> Attribution:
        """For the targets, or else the predicted classes. A search cuts the images unless it is given `regions`."""
        if self.smooth:
            return self._smoothed(net, images, targets)
        if not self.searches:
            maps, found = dense_maps(net, images, targets, self.method, **self.options)
            return Attribution(maps.cpu(), or_predicted(targets, found), found, None, [])
        logits = None
        if targets is None:
            targets = (logits := net.predict(images)).argmax(1)
        regions = self.search.cut(net.model, images) if regions is None else regions
        paths = greedy_search(Views(net, images, targets, regions, self.search.fill), self.search)
        return Attribution(heatmaps(paths), targets, logits, regions, paths)

    def _smoothed(self, net: Classifier, images: Images, targets: Labels | None) -> Attribution:
        logits, mirrored = net.predict(torch.cat([images, images.flip(-1)])).chunk(2)
        targets, cells = or_predicted(targets, logits), grid_side(images, self.search.grid)

        def explain(copies: Images, wanted: Labels) -> Maps:
            if self.method != SEARCH:
                return replace(self, smooth=0)(net, copies, wanted).maps
            views = Views(net, copies, wanted, self.search.cut(net.model, copies), self.search.fill)
            return search_maps(views, self.search, cells)

        # A few images at a time, so that memory does not grow with the copies of a large batch.
        mirrorable, size = mirrored.argmax(1) == logits.argmax(1), MAX_COPIES // self.smooth
        parts = zip(images.split(size), targets.split(size), mirrorable.split(size), strict=True)
        found = [smoothed(explain, *part, self.smooth, cells) for part in parts]
        maps, agreement = map(torch.cat, zip(*found, strict=True))
        return Attribution(peak_to_one(maps), targets, logits, None, [], agreement)
