"""The searches and the ranking loss, against the plain transcription."""

from functools import partial

import torch.nn.functional as F

import subreg_lib as sr
from subreg_lib.attribution.regions import label_maps
from tests import reference
from tests.benchmarks.drafts import Bench, plain_seconds
from tests.benchmarks.measure import DEIT, PLAIN, PRECISIONS, VIT_B, load, measure, our_step, photographs, row, step


def search(folder, images):
    yield from Bench(DEIT, folder, images).batches()


def search_vit_b(folder, images):
    yield from Bench(VIT_B, folder, 2).batches()


def quality(folder, images):
    yield from Bench(DEIT, folder, images).quality()


def quality_vit_b(folder, images):
    yield from Bench(VIT_B, folder, min(images, 10)).quality()


def exact(folder, images):
    model = load(DEIT)
    (image,), (label,) = photographs(model, folder, 1)
    plain = measure(partial(reference.search, model, image, grid(model, image), int(label)))
    for precision in PRECISIONS:
        ours = measure(partial(sr.explain, model, image, search="exact", precision=precision))
        note = f"n = 1, {ours.result.order.tolist() == plain.result[0]:d} in the same order"
        yield row("exact search, an image", DEIT, 1, precision, ours, PLAIN, plain.seconds, note)


def fine_grid(folder, images):
    model = load(DEIT)
    (image,), (label,) = photographs(model, folder, 1)
    theirs = plain_seconds(model, image, label, 14)
    for precision in PRECISIONS:
        ours = measure(partial(sr.explain, model, image, grid=14, search="draft", precision=precision))
        note = f"Insertion {ours.result.insertion:.2f}"
        yield row("draft search, 196 regions", DEIT, 1, precision, ours, PLAIN, theirs, note)


def grid(model, image):
    return label_maps(model, image[None], "grid", 7)[0]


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
