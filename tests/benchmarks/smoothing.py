"""What smoothing gives, next to the dense maps, and what it costs, next to plain greedy."""

from functools import partial

import numpy as np
import torch

import subreg_lib as sr
from subreg_lib.attribution.dense import correlations
from subreg_lib.attribution.paths import rank_pixels, rank_regions, trace
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import inference
from tests import reference
from tests.benchmarks.measure import DEIT, PLAIN, PRECISIONS, load, measure, photographs, row

ZOOM = sr.Transform.affine("zoom", zoom=1.25, shift=(0.08, -0.06))  # off centre, or a fixed map would follow it
MAPS = {
    name: {"method": name}
    for name in ("center", "gradcam", "gradcam++", "scorecam", "rollout", "grad_eclip", "attnlrp")
}
MAPS |= {"search": {"search": "draft"}, "search, smooth=16": {"smooth": 16}}


def smoothing(folder, images):
    """A row for each image and map. Score-CAM is dear, so it gets no second, zoomed, map."""
    model = load(DEIT)
    batch, labels = photographs(model, folder, images)
    regions = sr.Search().cut(model, batch)

    def maps_of(batch, options):
        return torch.from_numpy(np.array([e.heatmap for e in sr.explain(model, batch, target=labels, **options)]))

    for name, options in MAPS.items():
        maps, columns = maps_of(batch, options), {}
        if name != "scorecam":
            r = correlations(maps_of(ZOOM(batch), options), ZOOM.heat(maps))
            columns = {"r": r.diagonal().tolist(), "chance_r": r.fill_diagonal_(torch.nan).nanmean(1).tolist()}
        with inference(model) as net:
            for suffix, ranked in {"": rank_pixels(maps, 49), "_by_region": rank_regions(maps, regions)}.items():
                paths = trace(Views(net, batch, labels, ranked, "black"), deletion=False)
                columns[f"insertion{suffix}"] = [path.insertion() for path in paths]
        for i in range(len(batch)):
            found = dict.fromkeys(("r", "chance_r")) | {column: values[i] for column, values in columns.items()}
            yield {"map": name, "image": i, "precision": PRECISIONS[-1], **found}


def smoothing_speed(folder, images):
    model = load(DEIT)
    batch, labels = photographs(model, folder, 3)
    plain = measure(partial(reference.search, model, batch[0], sr.Search().cut(model, batch)[0], int(labels[0])))
    for precision in PRECISIONS:
        ours = measure(
            lambda precision=precision: [sr.explain(model, x, smooth=16, precision=precision) for x in batch]
        )
        yield row(
            "search, smooth=16", DEIT, 1, precision, ours._replace(seconds=ours.seconds / 3), PLAIN, plain.seconds
        )
