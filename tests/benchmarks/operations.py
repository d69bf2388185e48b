"""Every other public operation, against a peer where there is one."""

import copy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F

import subreg_lib as sr
from subreg_lib.losses.gradcam import composites, random_crops, warp
from subreg_lib.models import vit
from subreg_lib.models.runtime import inference
from tests import reference
from tests.benchmarks.measure import (
    DEIT,
    DEVICE,
    PRECISIONS,
    RESNET,
    load,
    measure,
    medians,
    our_step,
    photographs,
    row,
    step,
)


def agreement(explanations, maps):
    theirs = F.interpolate(torch.as_tensor(maps).cpu()[:, None], explanations[0].heatmap.shape, mode="bilinear")
    return (
        f"maps correlate {np.corrcoef(np.ravel([e.heatmap for e in explanations[:1]]), theirs[0].flatten())[0, 1]:.3f}"
    )


def cams(folder, images):
    if not find_spec("pytorch_grad_cam"):
        print("Skipped: pip install grad-cam")
        return
    from tests import peers

    for name in (DEIT, RESNET):
        model = load(name)
        images, _ = photographs(model, folder, 32)
        cases = [(method, batch) for method in ("gradcam", "gradcam++") for batch in (1, 32)]
        for method, batch in cases + [("scorecam", 1)] * (name == DEIT):
            with peers.explainer(copy.deepcopy(model), method) as peer:
                explain = partial(sr.explain, model, images[:batch], method=method, precision="float32")
                repeats = 25 if batch == 1 and method != "scorecam" else 2
                ours, theirs = medians([explain, partial(peer, images[:batch], None)], repeats)
            note = agreement(ours.result, theirs.result)
            yield row(method, name, batch, "float32", ours, "pytorch-grad-cam", theirs.seconds, note)


def attention_maps(folder, images):
    model = load(DEIT)
    images, labels = photographs(model, folder, batch := 8)
    twins = {
        "rollout": lambda: reference.rollout(model, images),
        "grad_eclip": lambda: torch.stack(list(map(partial(reference.grad_eclip, model), images, labels, strict=True))),
    }
    for method, twin in twins.items():
        ours, theirs = medians([partial(sr.explain, model, images, method=method, precision="float32"), twin], 5)
        note = agreement(ours.result, theirs.result.view(batch, 14, 14))
        yield row(method, DEIT, batch, "float32", ours, "plain code", theirs.seconds, note)


def losses(folder, images):
    model, twin = load(DEIT), load(DEIT, dynamic_img_size=True)
    images, labels = photographs(model, folder, batch := 4)

    def gc():
        composite, quadrant = composites(images, labels)
        penalty, logits = reference.gc_loss(twin, images, labels, composite, quadrant.int().argmax(1))
        (25 * penalty + F.cross_entropy(logits, labels)).backward()

    def cgc():
        penalty, *views = reference.cgc_loss(twin, images, partial(warp, matrices=random_crops(images, 0.08)))
        (0.5 * penalty + sum(F.cross_entropy(logits, labels) for logits in views)).backward()

    for name, plain in (("gc", gc), ("cgc", cgc)):
        ours, theirs = medians([our_step(model, name, images, labels, precision="float32")[0], step(twin, plain)], 3)
        yield row(f"{name.upper()} step", DEIT, batch, "float32", ours, "plain double backward", theirs.seconds)
    for name in ("mirror", "baseline"):
        (ours,) = medians([our_step(model, name, images, labels, precision=PRECISIONS[-1])[0]], 3)
        yield row(f"{name} step", DEIT, batch, PRECISIONS[-1], ours)


def workflow(folder, images):
    """The calls of a short session, on the drawn birds."""
    precision = PRECISIONS[-1]
    sr.load_dataset("demo")  # drawn on first use
    data, model = measure(partial(sr.load_dataset, "demo")), measure(partial(load, DEIT, img_size=128))
    yield row("load_dataset", "", len(data.result.train), "", data)
    yield row("load_model", DEIT, 1, "float32", model)
    data, config = data.result, sr.Config.from_profile("demo", "baseline", epochs=1, precision=precision)
    with TemporaryDirectory() as scratch:
        trained = measure(partial(sr.train, model.result, data, "baseline", config, runs=scratch))
        yield row("train, an epoch at 128 px", DEIT, len(data.train), precision, trained)
        yield row("export", DEIT, 1, "float32", measure(partial(sr.export, trained.result, f"{scratch}/export")))
    for name, options in {
        "exact search": {},
        "draft search": {"search": "draft"},
        "gradcam": {"method": "gradcam"},
    }.items():
        with TemporaryDirectory() as empty:  # rows are stored, as by default, but none is found
            found = measure(
                partial(sr.evaluate, trained.result, data.test, 5, precision=precision, cache=empty, **options)
            )
        yield row(
            f"evaluate at 128 px, {name}",
            DEIT,
            5,
            precision,
            found,
            note=f"Insertion {found.result.insertion.mean():.2f}",
        )


def scaling(folder, images):
    config, test = sr.Config.from_profile("smoke"), sr.load_dataset("demo").test
    model = sr.load_model(config.model, num_classes=len(test.classes), **config.model_options)
    for number, count in enumerate((10, 10, 100, 1000)):
        many = replace(test, records=[test.records[i % len(test)] for i in range(count)])
        found = measure(partial(sr.evaluate, model, many, search="draft", precision="float32", cache=False))
        if number:  # the first is a warm-up
            yield row("evaluate, draft search", "2-block ViT", count, "float32", found)


def compiled(folder, images):
    """Whether torch.compile (with CUDA graphs on a GPU) would pay for the search's forward passes."""
    model = load(DEIT)
    with inference(model, PRECISIONS[-1]) as net:
        image = photographs(model, folder, 1)[0].to(net.dtype)
        tokens = vit.embed(net.model, image).repeat(net.chunk(image), 1, 1)
        eager = partial(vit.classify, net.model, tokens)
        fast = partial(
            torch.compile(vit.classify, mode="reduce-overhead" if DEVICE.type == "cuda" else None), net.model, tokens
        )
        first = measure(fast).seconds
        ours, theirs = medians([fast, eager], 15)
    yield row(
        "a compiled chunk",
        DEIT,
        len(tokens),
        PRECISIONS[-1],
        ours,
        "not compiled",
        theirs.seconds,
        f"{first:.0f} s to compile",
    )
