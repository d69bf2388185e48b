"""The one way from a batch to its maps, which `explain` and `evaluate` share."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from subreg_lib.attribution.cam import or_predicted
from subreg_lib.attribution.dense import EXPLAINERS, MapFunction, dense_maps, options_of
from subreg_lib.attribution.paths import SearchPath
from subreg_lib.attribution.search import Search, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.checks import check_choice
from subreg_lib.config import Config
from subreg_lib.models.runtime import Classifier, resolve_precision
from subreg_lib.shapes import Images, LabelMaps, Labels, Logits, Maps

SEARCH = "smdl"  # the submodular search, under the name that its authors' code gave it


class Attribution(NamedTuple):
    maps: Maps  # float32 in [0, 1], on the CPU
    targets: Labels
    logits: Logits | None  # where they were needed, or came for free
    regions: LabelMaps | None  # these two are a search's
    paths: list[SearchPath]


@dataclass(frozen=True)
class Explainer:
    """A method with all its settings."""

    method: str | MapFunction
    search: Search
    precision: str
    options: dict[str, Any]  # a dense method's own keywords

    @classmethod
    def of(cls, model: nn.Module, method: str | MapFunction, config: Config | None, **settings: Any) -> Explainer:
        """From a user's keywords. Those that are left out come from `config`."""
        config = config or Config()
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
        return cls(method, search, precision, settings)

    @property
    def name(self) -> str:
        return self.method if isinstance(self.method, str) else getattr(self.method, "__name__", "own")

    @property
    def searches(self) -> bool:
        return self.method == SEARCH

    def __call__(
        self, net: Classifier, images: Images, targets: Labels | None = None, regions: LabelMaps | None = None
    ) -> Attribution:
        """For the targets, or else the predicted classes. A search cuts the images unless it is given `regions`."""
        if not self.searches:
            maps, found = dense_maps(net, images, targets, self.method, **self.options)
            return Attribution(maps.cpu(), or_predicted(targets, found), found, None, [])
        logits = None
        if targets is None:
            targets = (logits := net.predict(images)).argmax(1)
        regions = self.search.cut(net.model, images) if regions is None else regions
        paths = greedy_search(Views(net, images, targets, regions, self.search.fill), self.search)
        return Attribution(
            torch.from_numpy(np.array([path.heatmap() for path in paths])), targets, logits, regions, paths
        )
