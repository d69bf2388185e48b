"""Real steps with each paper's real checkpoints, on a few photographs. Slow: run with `pytest -m slow`."""

from dataclasses import replace

import pytest

import subreg_lib as sr
from subreg_lib.config import PROFILES, plan
from subreg_lib.study import Notebook
from tests import toys

RUNS = {"imagenet100": ["baseline", "subr"], "cub200": ["cgc", "vpt_deep"]}
FEW_STEPS = {"epochs": 1, "batch_size": 2, "grid": 2, "search_limit": 1, "dense_limit": 2}
OPEN_GATE = {"min_confidence": 0.0, "threshold": 0.0, "max_area": 1.0}


def few_images(profile):
    if profile == "cub200":
        data = sr.load_dataset(toys.samples("cub20"), classes=2)
        return replace(data, train=data.train.spread(2), val=data.val.spread(1), test=data.test.spread(2))
    data = sr.load_dataset(profile, toys.samples("imagenet_val200"))
    if profile == "imagenet1k":
        return replace(data, test=data.test.spread(2))
    data = data.keep_classes(data.classes[:2])  # the sample has no training split; nothing is scored for the record
    return replace(data, train=data.test.spread(2), val=data.test.spread(1), test=data.test.spread(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "model"), [(name, model) for name in (*RUNS, "imagenet1k") for model in PROFILES[name]["models"]]
)
def test_a_paper_profile_takes_real_steps(profile, model):
    notebook = Notebook(profile, model_name=model, settings=FEW_STEPS | OPEN_GATE | {"flip": True})
    notebook.data = data = few_images(profile)
    trained = notebook.pretrained
    for run in RUNS.get(profile, [None]):
        if run:
            trained = sr.train(notebook.start(run), data, plan(profile, run)["method"], notebook.config(run))
            assert sr.read_run(trained).history.gradient_norm[1] > 0
        assert sr.evaluate(trained, data.test, method="gradcam", metrics=["boxes"]).base_ch.between(0, 1).all()
        if run == "subr":
            assert sr.evaluate(trained, data.test, 1, config=notebook.config()).insertion.between(0, 1).all()
