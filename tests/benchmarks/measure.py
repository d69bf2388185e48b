"""What the benchmark's sections share: models, photographs, and the clock."""

import statistics
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import skimage.data
import torch
from PIL import Image

import subreg_lib as sr
from subreg_lib.data.pictures import image_names, read_image
from subreg_lib.models.outputs import scores_in
from subreg_lib.models.runtime import native_bfloat16
from subreg_lib.objective import Objective
from subreg_lib.parallel import own_device

MODELS = {
    "DeiT-Ti": "deit_tiny_patch16_224.fb_in1k",
    "ViT-B/16": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "ViT-L/16": "vit_large_patch16_224.augreg_in21k_ft_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "Swin-T": "swin_tiny_patch4_window7_224.ms_in1k",
    "transformers-ViT": "transformers:google/vit-base-patch16-224",
    "CLIP-B/32": "transformers:laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
    "SigLIP": "transformers:google/siglip-base-patch16-224",
}
DEIT, VIT_B, _, RESNET, *_ = MODELS
DEVICE = own_device()
HARDWARE = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU cores"
PRECISIONS = ["float32", *(["bfloat16"] if native_bfloat16(DEVICE) else [])]
PLAIN = "plain transcription, float32"


def load(name, **options):
    """The checkpoint, from the hub or its cache. With neither at hand, random weights, and every row says so."""
    try:
        return sr.load_model(MODELS.get(name, name), **options)
    except OSError:
        if name not in MODELS:
            raise
        load.random = True
        return sr.load_model(MODELS[name], pretrained=False, **options)


load.random = False


def _pictures(folder):
    if folder:
        return (read_image(Path(folder) / name) for name in image_names(Path(folder))[:200])
    whole = [Image.fromarray(getattr(skimage.data, name)()) for name in ("coffee", "chelsea", "rocket", "astronaut")]
    return (p.crop((4 * n, 0, p.width, p.height - 4 * n)) for n in range(8) for p in whole)


def photographs(model, folder, count):
    """Images and predictions: a folder's first confidently classified ones, then others. By default scikit-image's."""
    sure, others = [], []
    for picture in _pictures(folder):
        image = sr.preprocess(model, picture).to(DEVICE)
        with torch.no_grad():
            probability, label = scores_in(model(image[None]), 1)[0].softmax(0).max(0)
        (sure if probability > 0.8 else others).append((image, label))
        if len(sure) == count:
            break
    return tuple(map(torch.stack, zip(*(sure + others)[:count], strict=True)))


class Measured(NamedTuple):
    seconds: float
    peak_gb: float  # allocated on a GPU; on a CPU, the whole process's
    result: Any = None


def measure(function):
    process, done = psutil.Process(), threading.Event()
    peaks = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            peaks[0] = max(peaks[0], process.memory_info().rss)

    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    result = function()
    torch.get_device_module(DEVICE).synchronize()
    seconds = time.perf_counter() - start
    done.set()
    return Measured(seconds, (torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else peaks[0]) / 1e9, result)


def medians(functions, repeats):
    """Taking turns after a warm-up, so that a drift in the machine's speed hits each alike."""
    rounds = [[measure(function) for function in functions] for _ in range(repeats + 1)]
    return [
        own[-1]._replace(seconds=statistics.median(m.seconds for m in own)) for own in zip(*rounds[1:], strict=True)
    ]


def row(operation, model, batch, precision, ours, against=None, theirs=None, note=""):
    found = {"operation": operation, "model": model, "batch": batch, "precision": precision}
    found |= {"seconds": ours.seconds, "peak_gb": ours.peak_gb}
    found |= {"against": against, "their_seconds": theirs, "speedup": theirs / ours.seconds} if against else {}
    return found | {"note": "RANDOM WEIGHTS: no checkpoint was at hand" if load.random else note}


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
