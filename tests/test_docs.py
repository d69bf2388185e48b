"""The manual's examples run, and its names and links exist."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import papermill
import pytest
import skimage.data
import timm
import torch
import torch.distributed.run
from PIL import Image

import subreg_lib as sr
from notebooks import cli
from subreg_lib.config import PROFILES
from subreg_lib.study.parameters import as_mapping
from tests.quoted import PAGES
from tests.test_own_data import coco
from tests.toys import ROOT


def examples(page, language="python"):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


@pytest.fixture
def users_files(data, tmp_path, monkeypatch):
    """The files that the manual speaks of, in the working folder. The smoke profile stands in for the others."""
    monkeypatch.chdir(tmp_path)
    for name in PROFILES:
        monkeypatch.setitem(PROFILES, name, PROFILES["smoke"])
    Image.fromarray(skimage.data.chelsea()).save("cat.jpg")
    names = [f"{label}/{n}.jpg" for label in ("ant", "bee") for n in range(4)]
    for name, sample in zip(names, data.train, strict=False):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        sample.picture.save(tmp_path / "photos" / name)
    coco(tmp_path / "boxes.json", [(0, "ant", [1, 2, 3, 4], 0)], names)
    (tmp_path / "photos.csv").write_text(examples(ROOT / "docs/own_data.md", "csv")[0])
    torch.save(timm.create_model("deit_tiny_patch16_224", img_size=32, num_classes=2).state_dict(), "model.pth")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, users_files, start, monkeypatch, capsys):
    """As written, but for the downloads: the smoke profile's model and data stand in for those."""
    load_model, load_dataset = sr.load_model, sr.load_dataset
    monkeypatch.setattr(sr, "load_dataset", lambda name, **kw: load_dataset("smoke" if name == "demo" else name, **kw))
    monkeypatch.setattr(sr, "load_model", lambda name, **kw: load_model(name, **kw) if Path(name).exists() else start)
    exec("\n".join(examples(page)), {})
    assert "nan" not in (printed := capsys.readouterr().out).split()
    assert printed


COMMANDS = [line for page in PAGES for block in examples(page, "sh") for line in block.replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("line", COMMANDS)
def test_the_commands_reach_the_code_with_parameters_that_it_takes(line, users_files, monkeypatch, capsys):
    """Notebooks are opened and given their parameters, but not run: test_notebooks.py does that."""
    program, *words = shlex.split(line.replace("/datasets/imagenet", ""), comments=True)
    opened = []

    def prepare(source, target, parameters, *_):
        opened.append(source)
        assert parameters.keys() <= papermill.inspect_notebook(source).keys()
        sr.Config(**as_mapping("settings", parameters.get("settings", {})))

    if program.endswith("papermill"):
        prepare(ROOT / words[0], None, dict(zip(words[3::3], words[4::3], strict=True)))
    elif program.endswith("torchrun"):
        launcher = torch.distributed.run.get_args_parser().parse_args(words)
        arguments = [word for word in launcher.training_script_args if word != "--data"]
        monkeypatch.setattr(sys, "argv", ["run", *arguments])
        importlib.import_module(launcher.training_script).main()
        opened = re.findall("Stability", capsys.readouterr().out)
    elif words[0] in ("test", "bench"):  # these are this suite, and test_benchmark.py
        opened = subprocess.check_output(["make", "-n", *words], cwd=ROOT)
    else:
        make = ["make", "-s", "-i", "-o", "install", "CLI=printf '%s\\0'", *words]
        printed = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        monkeypatch.setattr(sys, "argv", ["cli", *printed.split("\0")[:-1]])
        monkeypatch.setattr(cli, "_execute", prepare)
        monkeypatch.setattr(cli, "_report", lambda target: None)
        cli.main()
    assert opened


def test_the_troubleshooting_page_quotes_real_messages():
    source = " ".join(path.read_text() for path in (ROOT / "subreg_lib").rglob("*.py"))
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    messages = [text.removeprefix("Unknown ") for row in rows for text in re.findall("`(.*?)`", row)]
    assert len(messages) > 20
    assert [text for text in messages if text not in source] == []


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
