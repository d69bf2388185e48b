"""The benchmark runs with no network and no Jupyter. Its times are not looked at."""

import os
import subprocess
import sys

import pandas as pd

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
