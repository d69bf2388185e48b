"""`sr.explain`: from whatever the user has to Explanations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from subreg_lib.attribution.cam import or_predicted
from subreg_lib.attribution.dense import MapFunction, check_method, dense_maps, precision_for
from subreg_lib.attribution.explanation import Explanation
from subreg_lib.attribution.paths import THRESHOLD
from subreg_lib.attribution.regions import Fill, Regions, colours, label_maps
from subreg_lib.attribution.scores import ScoreWeights
from subreg_lib.attribution.search import SEARCHES, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.checks import check_choice, check_range
from subreg_lib.models.heads import class_names
from subreg_lib.models.inputs import as_batch
from subreg_lib.models.runtime import Classifier, inference, own_random_state, resolve_precision
from subreg_lib.shapes import Images, Labels


def _as_targets(net: Classifier, images: Images, target: Any) -> Labels:
    targets = np.asarray(target.cpu() if isinstance(target, Tensor) else target)
    if targets.dtype.kind not in "iu" or targets.shape not in ((), (len(images),)):
        raise ValueError(f"target must be one class index, or one for each of the {len(images)} images: got {target}.")
    classes = net.outputs(images)
    for index in (targets.min(), targets.max()):
        check_range("target", int(index), 0, classes - 1)
    return torch.tensor(targets, dtype=torch.long, device=net.device).expand(len(images))


def explain(
    model: nn.Module,
    images: Any,
    *,
    method: str | MapFunction = "smdl",
    target: int | Sequence[int] | Tensor | None = None,
    regions: Regions = "grid",
    grid: int | None = None,
    fill: Fill = "black",
    weights: Sequence[float] = (1.0, 1.0, 1.0),
    threshold: float = THRESHOLD,
    early_stop: bool = False,
    search: str = "exact",
    precision: str = "auto",
    chunk: int | None = None,
    **options: Any,
) -> Any:
    """Explain one image (giving an Explanation) or a list or batch (giving a list). docs/api.md has the keywords.

    A tensor is what the model takes, already normalised. A path, PIL image or uint8 array is preprocessed.
    The model's mode, gradients and hooks, and the random state, are left as they were.
    """
    check_method(method, options)
    precision = precision_for(model, method, precision)
    check_choice("search", search, SEARCHES)
    check_range("threshold", threshold, 0, 1)
    many = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    if many and not len(images):
        return []

    with inference(model, precision, chunk) as net, own_random_state(device=net.device):
        batch = as_batch(net.model, images if many else [images]).to(net.device)
        targets = None if target is None else _as_targets(net, batch, target)
        if method == "smdl":
            targets = net.predict(batch).argmax(1) if targets is None else targets
            maps = label_maps(net.model, batch, regions, grid)
            views, stop_at = Views(net, batch, maps, fill), threshold if early_stop else None
            paths = greedy_search(views, targets, ScoreWeights(*weights), search=search, stop_at=stop_at)
            # Without the whole order there is no heat to share out, so the map is the selection.
            heatmaps = [
                path.mask(len(path.order)).astype(np.float32) if early_stop else path.heatmap() for path in paths
            ]
            extras: list[dict[str, Any]] = [
                {"regions": labels.cpu().numpy().copy(), "path": path, "search": search, "threshold": threshold}
                for labels, path in zip(maps, paths, strict=True)
            ]
        else:
            dense, logits = dense_maps(net, batch, targets, method, **options)
            targets = or_predicted(targets, logits)
            heatmaps, extras = list(dense.cpu().numpy()), [{}] * len(batch)

    pictures = (255 * colours(net.model, batch)).round().byte().cpu()
    pictures = (pictures if pictures.shape[1] == 3 else pictures[:, :1].expand(-1, 3, -1, -1)).permute(0, 2, 3, 1)
    indices = targets.tolist()
    names = method_name(method), resolve_precision(model, precision)
    found = [
        Explanation(heatmap, index, label, picture, *names, **extra)
        for heatmap, index, label, picture, extra in zip(
            heatmaps, indices, class_names(net.model, indices), pictures.numpy(), extras, strict=True
        )
    ]
    return found if many else found[0]


def method_name(method: str | MapFunction) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", "own")
