"""The manual's examples run, its names exist, and its tables are the committed results."""

import importlib
import re

import pandas as pd
import pytest
import skimage.data
from PIL import Image

import subreg_lib as sr
from subreg_lib.config import PROFILES
from subreg_lib.study import Results, tables
from tests.toys import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, start, tmp_path, monkeypatch, capsys):
    """As written, with the smoke profile's model and data standing in for the demo's."""
    load_model, load_dataset = sr.load_model, sr.load_dataset
    monkeypatch.setitem(PROFILES, "demo", PROFILES["smoke"])
    monkeypatch.setattr(sr, "load_dataset", lambda name: load_dataset("smoke"))
    monkeypatch.setattr(sr, "load_model", lambda name, **_: start if isinstance(name, str) else load_model(name))
    monkeypatch.chdir(tmp_path)
    Image.fromarray(skimage.data.chelsea()).save("cat.jpg")
    exec("\n".join(examples(page)), {})
    assert "nan" not in (printed := capsys.readouterr().out).split()
    assert printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_map_of_the_papers_names_real_functions():
    names = re.findall(r"`([a-z]+(?:\.\w+)+)`", (ROOT / "docs" / "papers.md").read_text())
    assert len(names) > 20
    for name in names:
        module, _, attribute = name.rpartition(".")
        assert hasattr(importlib.import_module(f"subreg_lib.{module}"), attribute), name


def test_every_setting_is_documented():
    text = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in sr.Config.model_fields if f"`{name}`" not in text] == []


def markdown(frame):
    return "\n".join("| " + " | ".join(row) + " |" for row in frame.astype(str).to_numpy())


def quoted_tables():
    """The rows that the README and the speed page must show, from the committed results."""
    ours = tables.build("a_table1", Results(ROOT / "data/results/cub20")).ours
    cub = ours[["Accuracy", "Stability", "Flip IoU", "Unreached", "Area", "Insertion", "Deletion"]]
    names = ("search", "ranking", "cams", "cam_losses", "memory")
    *timed, memory = (pd.read_csv(ROOT / "data/results/benchmark" / f"{name}.csv") for name in names)
    times = pd.concat(timed)[["operation", "model", "batch", "seconds", "against", "speedup"]]
    times = times.assign(seconds=times.seconds.map("{:.3g}".format), speedup=times.speedup.map("{:.2f}x".format))
    memory = memory[["operation", "model", "batch"]].assign(peak=memory.peak_gb.map("{:.1f} GB".format))
    return markdown(cub.map("{:.3f}".format).reset_index()), markdown(times), markdown(memory)


def test_quoted_tables_are_the_committed_results():
    cub, times, memory = quoted_tables()
    assert cub in (ROOT / "README.md").read_text()
    assert times in (speed := (ROOT / "docs/speed.md").read_text())
    assert memory in speed
