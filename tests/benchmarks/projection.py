"""The GPU-hours of the papers' profiles: counted passes, times a pass's measured (on a GPU) or assumed time."""

import torch
from torch.utils.flop_counter import FlopCounterMode

import subreg_lib as sr
from subreg_lib import cost
from subreg_lib.config import PROFILES, plan
from tests.benchmarks.measure import DEVICE, MODELS

ASSUMED_FLOPS = 250e12  # a quarter of an H100's bfloat16 peak
REGIONS = 49
RANKING = ["subr"] * 10  # notebook 03's, and those of the two ablations
PROMPTS = ["linear", "mlp", "vpt_deep", "vpt_shallow", "vpt_shallow_cgc"]
# A profile's training and test images, and the parts of its study with their runs.
STUDIES = {
    "imagenet100": (
        126_689,
        5_000,
        {
            "baseline and fast recipe": ["baseline", "subr"],
            "baseline and exact recipe": ["baseline", "subr_exact"],
            "all notebooks": [
                "baseline",
                "continued",
                "masked",
                "gc",
                "cgc",
                "mirror",
                "subr_mirror",
                "subr_exact",
                *RANKING,
            ],
        },
    ),
    "cub200": (5_994, 5_794, {"all notebooks": ["baseline", "continued", "masked", "cgc", *PROMPTS]}),
    "imagenet1k": (0, 50_000, {"all notebooks": []}),
}


def _pass_seconds(model):
    if DEVICE.type == "cuda":
        return cost.pass_seconds(model.to(DEVICE))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.to("meta")(torch.zeros(1, 3, 224, 224, device="meta"))
    return counter.get_total_flops() / ASSUMED_FLOPS


def _passes(profile, name, run, train, test):
    exact, run = run == "subr_exact", run.removesuffix("_exact")
    config = sr.Config.from_profile(profile, run, model=name, exact_recipe=exact)
    training = config.epochs * train * cost.training_passes(plan(profile, run, name)["method"], config, REGIONS)
    searches = sum(cost.search_passes("exact", REGIONS, share) for share in (1, 0.3))  # the image's, and its mirror's
    return training + 4 * test + (run not in PROMPTS) * min(test, config.search_limit or test) * searches


def projection(folder, images):
    short = {name: label for label, name in MODELS.items()}
    for profile, (train, test, parts) in STUDIES.items():
        for name in PROFILES[profile]["models"]:
            model = sr.load_model(name, pretrained=False, device="cpu")
            seconds = _pass_seconds(model)
            for part, runs in parts.items():
                # With no training, Score-CAM's pass for each channel is most of the work.
                passes = sum(_passes(profile, name, run, train, test) for run in runs) or test * (
                    model.num_features + 30
                )
                found = {"profile": profile, "model": short[name], "part": part, "gpu_hours": passes * seconds / 3600}
                yield found | {"pass_time": "measured" if DEVICE.type == "cuda" else "assumed"}
