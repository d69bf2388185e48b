"""The benchmark runs with no network and no Jupyter. Its times are not looked at."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import subreg_lib as sr
from tests import toys
from tests.benchmarks import drafts
from tests.toys import ROOT

SCRIPT = """
import sys
sys.modules |= dict.fromkeys(["IPython", "papermill", "ipywidgets", "nbformat", "pytest"])
from tests.benchmarks import measure, run, searches
measure.MODELS["DeiT-Ti"], create = "vit_tiny_patch16_224", measure.sr.load_model
measure.sr.load_model = lambda name, **options: create(name, patch_size=32, embed_dim=6, depth=1, **options)
for name in ("search", "quality"):
    run.run_section(name, None, 2)
"""


def test_the_search_sections_run_offline(tmp_path):
    offline = {
        "SUBREG_HOME": str(tmp_path),
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
    }
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, env=os.environ | offline, check=True)
    times, quality = (pd.read_csv(tmp_path / f"out/benchmark/{name}.csv") for name in ("search", "quality"))
    assert times.note.str.contains("RANDOM WEIGHTS").all()
    assert quality.random.all()
    assert quality.picture.nunique() == 2


def test_a_models_drafts_are_measured_once(tmp_path, monkeypatch, data):
    for i in range(2):
        data.test[i].picture.save(tmp_path / f"{i}.png")
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path / ".home"))
    model = toys.vit(depth=1).to(drafts.DEVICE)
    monkeypatch.setattr(sr, "load_model", lambda _: model)
    command, tables = ["toy", "--data", str(tmp_path), "--precision", "float32", "--counts", "3"], []
    for _ in range(2):
        drafts.main(command)
        tables.append([pd.read_csv(tmp_path / f".home/out/benchmark/drafts_toy_{part}.csv") for part in drafts.PARTS])
    assert all(first.equals(again) for first, again in zip(*tables, strict=True))  # the times too
    exact = sr.explain(model, sorted(tmp_path.glob("*.png")), search="exact", precision="float32")
    assert tables[0][0].greedy_insertion.mean() == pytest.approx(np.mean([e.insertion for e in exact]), abs=0.02)


def test_published_greedy_scores_serve_only_their_own_model_and_picture(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path))
    monkeypatch.setattr(drafts, "PUBLISHED", tmp_path)
    monkeypatch.setattr(drafts, "load", lambda seed: toys.vit(seed=int(seed)).to(drafts.DEVICE))
    ours, other = (drafts.Bench(seed, None, 1) for seed in "12")
    known, new = toys.pictures(2)
    key = {"weights": ours.weights, "picture": drafts.picture_key(known), "precision": "float32"}
    pd.DataFrame([key | dict.fromkeys(drafts.SCORES, 7)]).to_csv(tmp_path / "greedy.csv")
    found = [bench.greedy(image)["greedy_insertion"] for bench, image in [(ours, known), (ours, new), (other, known)]]
    assert found[0] == 7 > 1 >= max(found[1:])


def test_a_ported_vit_gives_the_same_logits(monkeypatch):
    model, images = toys.vit().double(), toys.pictures(2).double()
    monkeypatch.setattr(drafts, "load", {"toy": model}.get)
    bare, ported = (drafts.Bench(name, None, 1) for name in ("toy", "toy in transformers"))
    assert ported.weights == bare.weights
    torch.testing.assert_close(ported.model(images).logits, model(images))


def test_a_summary_by_hand():
    columns = {"seconds": [1, 3], "greedy_seconds": [20, 20], "insertion": [0.5, 0.7], "greedy_insertion": [0.7, 0.8]}
    same = dict.fromkeys(["model", "search", "precision", "deletion", "greedy_deletion", "area", "greedy_area"], 0)
    (found,) = drafts.summary(pd.concat([pd.DataFrame(columns | same)] * 3).assign(picture=range(6)))
    expected = {"speedup": 10, "of_greedys_insertion": 0.8, "insertion_change": -0.15}
    expected["insertion_ci95"] = 2.570582 * 0.05 / 5**0.5  # Student's t with 5 degrees of freedom
    assert {name: found[name] for name in expected} == pytest.approx(expected)
