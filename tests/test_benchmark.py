"""The benchmark runs with no network and no Jupyter. Its times are not looked at."""

import os
import subprocess
import sys

import pandas as pd
import pytest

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
run.plot(run.home() / "out" / "benchmark")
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
    assert (quality.query("order == 'greedy'").agreement == 1).all()
    assert (tmp_path / "out/benchmark/speed_quality.png").exists()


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
    greedy, *_, draft = tables[0][0].itertuples()
    assert (greedy.speedup, greedy.of_greedys_insertion, draft.images) == (1, 1, 2)
    assert draft.insertion - greedy.insertion == pytest.approx(draft.insertion_change, abs=1e-4)
