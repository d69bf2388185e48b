"""The searches and the ranking loss, against the plain transcription."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import subreg_lib as sr
from subreg_lib.attribution.paths import SearchPath, trace
from subreg_lib.attribution.regions import label_maps
from subreg_lib.attribution.views import Views
from subreg_lib.metrics.overlap import QUARTER, iou
from subreg_lib.models.loading import model_digest
from subreg_lib.models.runtime import inference
from subreg_lib.storage import digest, home, read_json, write_json
from tests import reference
from tests.benchmarks.measure import (
    DEIT,
    PLAIN,
    PRECISIONS,
    VIT_B,
    Measured,
    load,
    measure,
    our_step,
    photographs,
    row,
    step,
)

BATCH = 5


def grid(model, image, side=7):
    return label_maps(model, image[None], "grid", side)[0]


def stored_path(model, image, precision):
    """The file of a greedy order, which is too dear to find twice."""
    return home() / "cache" / "benchmark" / f"{digest(model_digest(model), image.tolist(), precision)}.json"


def plain_search(model, image, label):
    order, kept, removed = reference.search(model, image, grid(model, image), label)
    found = {"order": order, "kept": [removed[-1], *kept], "removed": [kept[-1], *removed]}
    write_json(stored_path(model, image, "float32"), found)
    return order


def timings(name, folder, count, batch, singles):
    """The transcription does the same passes whatever the image, so it is timed on the first of each batch."""
    model = load(name)
    images, labels = photographs(model, folder, count)
    for precision in PRECISIONS:  # a warm-up
        sr.explain(model, images[0], grid=2, search="draft", precision=precision)
    ours = {}
    for turn, (part, label) in enumerate(zip(images.split(batch), labels[::batch], strict=True)):  # against drift
        plain = measure(partial(plain_search, model, part[0], int(label)))
        for precision in PRECISIONS:
            for kind, some in [("draft", part)] + [("exact", part[:1]), ("draft", part[:1])] * (turn < singles):
                found = measure(partial(sr.explain, model, some, search=kind, precision=precision))
                ours.setdefault((kind, len(some), precision), []).append((found, plain))
    for (kind, size, precision), runs in ours.items():
        searched = size * len(runs)
        mean = Measured(sum(found.seconds for found, _ in runs) / searched, max(found.peak_gb for found, _ in runs))
        same = sum(found.result[0].order.tolist() == plain.result for found, plain in runs)
        note = f"n = {searched}" + f", {same} in the same order" * (kind == "exact")
        theirs = np.mean([plain.seconds for _, plain in runs])
        yield row(f"{kind} search, an image", name, size, precision, mean, PLAIN, theirs, note)


def search(folder, images):
    yield from timings(DEIT, folder, images, BATCH, singles=1)


def search_vit_b(folder, images):
    yield from timings(VIT_B, folder, 2, 2, singles=0)


def _greedy(model, image, precision):
    """The exact search's path at this precision, unless a timing has left the transcription's."""
    if not (file := stored_path(model, image, precision)).exists():
        path = sr.explain(model, image, search="exact", precision=precision).path
        write_json(file, {name: getattr(path, name).tolist() for name in ("order", "kept", "removed")})
    stored = read_json(file)
    return SearchPath(grid(model, image).cpu().numpy(), **{name: np.array(values) for name, values in stored.items()})


def _by_gradcam(model, image, label):
    """The same regions in the order of their mean Grad-CAM: what no search at all gives."""
    heat, regions = torch.from_numpy(sr.explain(model, image, method="gradcam").heatmap), grid(model, image).cpu()
    rank = regions.flatten().bincount(heat.flatten()).argsort(descending=True, stable=True).argsort()
    with inference(model) as net:
        return trace(Views(net, image[None], label[None], rank[regions][None], "black"))[0]


def qualities(name, folder, count, precisions):
    model = load(name)
    for number, (image, label) in enumerate(zip(*photographs(model, folder, count), strict=True)):
        paths = {"greedy": (greedy := _greedy(model, image, precisions[0]))}
        paths |= {f"draft, {p}": sr.explain(model, image, search="draft", precision=p).path for p in precisions}
        paths |= {"Grad-CAM order": _by_gradcam(model, image, label)} if name == DEIT else {}
        for kind, path in paths.items():
            quarter = int((path.area >= QUARTER).argmax())
            scores = {
                "insertion": path.insertion(),
                "deletion": path.deletion(),
                "area": path.area[path.stop(sr.Search.threshold)],
            }
            scores["agreement"] = iou(path.mask(quarter), greedy.mask(quarter))
            yield {"model": name, "image": number, "order": kind, **scores, "random_weights": load.random}


def quality(folder, images):
    yield from qualities(DEIT, folder, images, PRECISIONS)


def quality_vit_b(folder, images):
    yield from qualities(VIT_B, folder, min(images, 10), PRECISIONS[-1:])


def fine_grid(folder, images):
    """196 regions. The transcription is timed on three of its steps, and scaled by its count of views."""
    model = load(DEIT)
    (image,), (label,) = photographs(model, folder, 1)
    steps = [[[*range(done), r] for r in range(done, 196)] for done in (32, 98, 164)]
    with torch.no_grad():
        sample = measure(lambda: [reference.psi(model, image, grid(model, image, 14), s, int(label)) for s in steps])
    theirs = sample.seconds * (196 * 197 / 2) / sum(map(len, steps))
    for precision in PRECISIONS:
        ours = measure(partial(sr.explain, model, image, grid=14, search="draft", precision=precision))
        note = f"Insertion {ours.result.insertion:.2f}; the transcription's time is scaled up from three steps"
        yield row("draft search, 196 regions", DEIT, 1, precision, ours, PLAIN, theirs, note)


def ranking(folder, images):
    model = load(DEIT)
    images, labels = photographs(model, folder, count := 2)
    gate = {"min_confidence": 0.0, "threshold": 0.0} if load.random else {}

    def plain():
        F.cross_entropy(model(images), labels).backward()
        for image, label in zip(images, labels.tolist(), strict=True):
            for term in reference.ranking_terms(model, image, grid(model, image), label, **gate):
                (0.1 * term / count).backward()

    theirs = measure(step(model, plain)).seconds
    for precision in PRECISIONS:
        for name, recipe in (("fast recipe", {"search": "draft", "pairs": 6}), ("exact recipe", {})):
            run, objective = our_step(model, "subr", images, labels, precision=precision, **recipe, **gate)
            ours = measure(run)
            note = f"{round(count * objective.parts[0][0].stats['passed'])} of {count} pass the gate"
            yield row(f"ranking step, {name}", DEIT, count, precision, ours, PLAIN, theirs, note)


def memory(folder, images):
    model = load(VIT_B)
    images, labels = photographs(model, folder, 32)
    for pairs in (2, 48):
        given = (labels + 1) % 1000
        # One greedy step, whose hinges are all active.
        settings = {"pairs": pairs, "threshold": 0.0, "margin": 1.0, "min_confidence": 0.0, "precision": "float32"}
        run, _ = our_step(model, "subr", images, given, **settings)
        run()  # AdamW's state counts from the second step on
        given[0] = labels[0]  # one sample goes through the gate; more would only take longer
        yield row(f"ranking step, {pairs} active pairs", VIT_B, 32, "float32", measure(run))
