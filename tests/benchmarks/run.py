"""Times the fast paths against plain code and pytorch-grad-cam, in one run. Start it with `make bench`."""

import argparse
import copy
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image

import subreg_lib as sr
from subreg_lib.data.images import image_names, read_image
from subreg_lib.losses.gradcam import composites, random_crops, warp
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.models.runtime import default_device, native_bfloat16
from subreg_lib.objective import Objective
from subreg_lib.storage import home
from subreg_lib.study.results import write_csv
from subreg_lib.study.tables import short_name
from tests import peers, reference, toys

DEIT, VIT_B, RESNET = "deit_tiny_patch16_224.fb_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k", "resnet18.a1_in1k"
DEVICE = default_device()
PRECISIONS = ["float32", *(["bfloat16"] if native_bfloat16(DEVICE) else [])]
PLAIN = "plain transcription, float32"


def photographs(model, folder, count=22):
    """A batch from a folder, or from scikit-image's photographs, with the most confidently classified first."""
    if folder:
        pictures = [read_image(Path(folder) / name) for name in image_names(Path(folder))[:count]]
    else:
        whole = [
            Image.fromarray(getattr(skimage.data, name)()) for name in ("coffee", "chelsea", "rocket", "astronaut")
        ]
        pictures = [p.crop((4 * n, 0, p.width, p.height - 4 * n)) for n in range(count // 4) for p in whole]
    images = torch.stack([preprocessing_of(model).for_evaluation(picture)[0] for picture in pictures]).to(DEVICE)
    with torch.no_grad():
        probability, labels = model(images).softmax(1).max(1)
    order = (probability <= 0.8).int().argsort(stable=True)
    return images[order], labels[order]


def clock(function):
    start = time.perf_counter()
    result = function()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start, result


def medians(functions, repeats):
    """Taking turns after a warm-up, so that a drift in the machine's speed hits each alike."""
    rounds = [[clock(function)[0] for function in functions] for _ in range(repeats + 1)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def row(operation, model, batch, precision, seconds, against=None, theirs=None, **more):
    ratio = {"against": against, "their_seconds": theirs, "speedup": theirs / seconds} if against else {}
    return (
        {"operation": operation, "model": short_name(model), "batch": batch, "precision": precision, "seconds": seconds}
        | ratio
        | more
    )


def step(model, backward):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)  # the full cost, with the same weights for each contender

    def run():
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def our_step(model, method, images, labels, **settings):
    objective = Objective(model, method, sr.Config(**settings))
    return step(model, lambda: objective(images, labels)[0].backward()), objective


def search(folder, count=2):
    model = sr.load_model(DEIT)
    images, labels = (x[:count] for x in photographs(model, folder))
    regions = toys.grid(7, 224).to(DEVICE)
    times, same = dict.fromkeys([PLAIN, *PRECISIONS], 0.0), dict.fromkeys(PRECISIONS, 0)
    for image, label in zip(images, labels.tolist(), strict=True):  # in turns, against drift
        seconds, (order, _, _) = clock(partial(reference.search, model, image, regions, label))
        times[PLAIN] += seconds
        for precision in PRECISIONS:
            seconds, e = clock(partial(sr.explain, model, image, precision=precision))
            times[precision] += seconds
            same[precision] += e.order.tolist() == order
    for precision in PRECISIONS:
        note = f"{same[precision]} of {count} orders identical"
        yield row(
            "search, whole order", DEIT, 1, precision, times[precision] / count, PLAIN, times[PLAIN] / count, note=note
        )


def ranking(folder, count=2):
    model = sr.load_model(DEIT)
    images, labels = (x[:count] for x in photographs(model, folder))

    def plain():
        F.cross_entropy(model(images), labels).backward()
        for image, label in zip(images, labels.tolist(), strict=True):
            for term in reference.ranking_terms(model, image, toys.grid(7, 224).to(DEVICE), label):
                (0.1 * term / count).backward()

    theirs, _ = clock(step(model, plain))
    for precision in PRECISIONS:
        for pairs, name in ((None, "exact gradient"), (6, "6 sampled pairs")):
            run, objective = our_step(model, "subr", images, labels, pairs=pairs, precision=precision)
            seconds, _ = clock(run)
            note = f"{round(count * objective.parts[0][0].stats['passed'])} of {count} pass the gate"
            yield row(f"ranking step, {name}", DEIT, count, precision, seconds, PLAIN, theirs, note=note)


def _peak(folder, settings):
    model = sr.load_model(VIT_B)
    images, labels = photographs(model, folder)
    given = (labels + 1) % 1000
    run, objective = our_step(model, "subr", images, given, precision="float32", **settings)
    run()  # AdamW's state counts from the second step on
    given[0] = labels[0]  # one sample goes through the gate; more would only take longer
    run()
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9, objective.parts[0][0].stats
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, objective.parts[0][0].stats


def memory(folder):
    for pairs in (2, 48):
        settings = {"pairs": pairs, "threshold": 0.0, "margin": 1.0}  # one greedy step, whose hinges are all active
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peak, stats = fresh.submit(_peak, folder, settings).result()
        assert stats["passed"], "the first photograph did not pass the gate, so nothing was measured"
        yield row(f"ranking step, {pairs} active pairs", VIT_B, 32, "float32", None, peak_gb=peak)


def cams(folder):
    for name in (DEIT, RESNET):
        model = sr.load_model(name)
        images, _ = photographs(model, folder)
        cases = [(method, batch) for method in ("gradcam", "gradcam++") for batch in (1, 32)]
        for method, batch in cases + [("scorecam", 1)] * (name == DEIT):
            with peers.explainer(copy.deepcopy(model), method) as peer:
                ours = partial(sr.explain, model, images[:batch], method=method, precision="float32")
                times = medians(
                    [ours, partial(peer, images[:batch], None)], 25 if batch == 1 and method != "scorecam" else 3
                )
            yield row(method, name, batch, "float32", times[0], "pytorch-grad-cam", times[1])


def cam_losses(folder, batch=4):
    model, twin = sr.load_model(DEIT), sr.load_model(DEIT, dynamic_img_size=True)
    images, labels = (x[:batch] for x in photographs(model, folder))

    def gc():
        composite, quadrant = composites(images, labels)
        penalty, logits = reference.gc_loss(twin, images, labels, composite, quadrant.int().argmax(1))
        (25 * penalty + F.cross_entropy(logits, labels)).backward()

    def cgc():
        penalty, *views = reference.cgc_loss(twin, images, partial(warp, matrices=random_crops(images, 0.08)))
        (0.5 * penalty + sum(F.cross_entropy(logits, labels) for logits in views)).backward()

    for name, plain in (("gc", gc), ("cgc", cgc)):
        ours, theirs = medians([our_step(model, name, images, labels, precision="float32")[0], step(twin, plain)], 3)
        yield row(f"{name.upper()} step", DEIT, batch, "float32", ours, "plain double backward", theirs)


SECTIONS = {section.__name__: section for section in (cams, cam_losses, search, ranking, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of photographs; by default, scikit-image's")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    args = parser.parse_args()
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU cores"
    print(f"{hardware}; precisions: {', '.join(PRECISIONS)} (bfloat16 is timed only where it is native)")
    for name in args.only:
        rows = []
        for found in SECTIONS[name](args.data):
            print(
                *(f"{value:.3g}" if isinstance(value, float) else value for value in found.values()),
                sep=" | ",
                flush=True,
            )
            rows.append(found | {"hardware": hardware})
        write_csv(pd.DataFrame(rows), home() / "out" / "benchmark" / f"{name}.csv")
    print(f"Written to {home() / 'out' / 'benchmark'}")


if __name__ == "__main__":
    main()
