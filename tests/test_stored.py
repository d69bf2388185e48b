"""A stored result is reused only while nothing that it depends on has changed, and storing loses nothing."""

import copy
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import subreg_lib as sr
from subreg_lib import evaluation, runs, storage, training
from subreg_lib.keys import key
from subreg_lib.models.loading import model_digest
from tests import toys


@pytest.fixture
def computed(monkeypatch):
    """One entry for each batch that is evaluated afresh."""
    calls, compute = [], evaluation._rows
    monkeypatch.setattr(evaluation, "_rows", lambda *arguments: calls.append(1) or compute(*arguments))
    return calls


class Tempered(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.temperature = model, 1.0
        sr.set_preprocessing(self, 32, (0.5,) * 3, (0.5,) * 3)

    def forward(self, x):
        return self.model(x) / self.temperature / float(os.environ.get("COOLING", 1))


def test_rows_are_reused_for_the_same_model_images_and_settings_only(data, computed):
    model = toys.vit(num_classes=8, seed=5)

    def run(limit=10, **options):
        computed.clear()
        return sr.evaluate(model, data.test, limit, method="gradcam", **options), len(computed)

    (first, fresh), (again, repeated) = run(), run()
    pd.testing.assert_frame_equal(first, again, check_exact=True)
    assert (fresh, repeated, run(16)[1], run(fill="mean")[1], run(cache=False)[1]) == (1, 0, 1, 1, 1)
    assert "tilt_iou" in run(transforms=["tilt"])[0]
    leans = [run(transforms=[sr.Transform.affine("lean", degrees=d)])[1] for d in (5, 9, 5)]
    assert leans == [1, 1, 0]


def two_heads(model):
    attention = model.model.blocks[0].attn
    attention.num_heads, attention.head_dim = 2, 12


CHANGES = {
    "weights": lambda m: m.model.head.bias.data[0].add_(1),
    "hook": lambda m: m.model.head.register_forward_hook(lambda module, x, y: 2 * y),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda module, x: x[0].flip(-1)),
    "attribute": lambda m: setattr(m, "temperature", 1.001),
    "heads": two_heads,
    "method": lambda m: setattr(m.model, "forward_head", lambda x: m.model.head(x[:, 1])),
    "preprocessing": lambda m: sr.set_preprocessing(m, 32, 0.5, 0.5, crop_pct=0.5),
    "independent labels": sr.set_multi_label,
    "environment": lambda m: os.environ.update(COOLING="2"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_behaves_differently_gets_fresh_rows(data, tmp_path, change, monkeypatch):
    monkeypatch.setenv("COOLING", "1")
    model, options = Tempered(toys.vit(num_classes=8)), {"metrics": (), "precision": "float32"}
    before = sr.evaluate(model, data.test, 4, cache=tmp_path, **options)
    CHANGES[change](model)
    after = sr.evaluate(model, data.test, 4, cache=tmp_path, **options)
    assert after.equals(sr.evaluate(model, data.test, 4, cache=False, **options))
    assert not after.equals(before)


CELL = """
import torch
STRENGTH = {}
def helper(x): return {}
def loss(model, images, labels, power={}): return STRENGTH * torch.stack([helper(x) for x in images]) ** power
"""


def test_a_functions_key_covers_its_code_defaults_globals_and_helpers_but_not_its_place():
    def key_of(*values, file="<cell 1>", above=""):
        exec(compile(above + CELL.format(*values), file, "exec"), namespace := {})
        return key(namespace["loss"])

    assert key_of(1, "x", 2) == key_of(1, "x", 2, file="<cell 7>", above="\n\n")
    others = [(2, "x", 2), (1, "-x", 2), (1, "x", 3), ("torch.ones(2)", "x", 2), ("torch.zeros(2)", "x", 2)]
    assert len({key_of(1, "x", 2), *(key_of(*values) for values in others)}) == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda n: pd.DataFrame({"x": [0] * 500 + [n] + [0] * 500, "name": "a"}),
        lambda n: np.arange(2000) % (n + 900),
        lambda n: deque([n]),
        lambda n: Image.new("L", (4, 4), n),
        lambda n: partial(torch.roll, shifts=n),
        lambda n: v2.Compose([v2.GaussianBlur(3, n)]),
        lambda n: torch.full((3,), n).add,
        lambda n: SimpleNamespace(inner={"config": sr.Config(seed=n), "device": torch.device("cpu")}),
    ],
)
def test_a_key_follows_the_contents_of_any_object(make):
    assert key(make(1)) == key(make(1)) != key(make(2))


def test_what_cannot_be_described_is_never_taken_for_the_same():
    assert key(lock := threading.Lock()) != key(lock)


def test_a_regulariser_with_a_plain_init_has_a_run_for_each_strength(baseline, data, config):
    class Shrink(sr.Regulariser):
        name = "shrink"

        def __init__(self, strength):
            super().__init__()
            self.strength = strength

        def terms(self, model, images, labels, seeds=None):
            self.stats = {"images": len(images)}
            return {"shrink": self.strength * model(images).square().mean()}

    loss = Shrink(1)
    weak, again, strong = (sr.read_run(sr.train(baseline, data, one, config)) for one in (loss, loss, Shrink(10)))
    assert weak.folder == again.folder != strong.folder
    assert strong.history.val_shrink[0] == pytest.approx(10 * weak.history.val_shrink[0])


def test_accelerate_and_subreg_leave_each_other_alone(baseline, data, config, tmp_path):
    script = f"""
import subreg_lib as sr
model = sr.load_model({str(sr.read_run(baseline).folder)!r})
sr.train(model, sr.load_dataset("smoke"), "baseline", sr.Config(**{config.model_dump()}), runs={str(tmp_path / "a")!r})
from accelerate import Accelerator
assert Accelerator(cpu=True, mixed_precision="no").gradient_accumulation_steps == 4
"""
    settings = {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4", "ACCELERATE_MIXED_PRECISION": "bf16"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | settings)
    plain = sr.read_run(sr.train(baseline, data, "baseline", config))
    pd.testing.assert_frame_equal(sr.read_run(tmp_path / "a" / plain.folder.name).history, plain.history, atol=1e-4)


def test_a_finished_run_is_readable_by_others_and_reused_without_writing(baseline, data, config, tmp_path, monkeypatch):
    umask = os.umask(0o022)
    try:
        folder = sr.read_run(sr.train(baseline, data, "baseline", config, runs=tmp_path)).folder
    finally:
        os.umask(umask)
    assert {(folder / name).stat().st_mode & 0o777 for name in ("run.json", "model.safetensors")} == {0o644}
    for name in ("FileLock", "fit"):  # rights do not bind root, so a read-only folder is mocked
        monkeypatch.setattr(training, name, None)
    monkeypatch.setattr(os, "mkdir", None)
    assert sr.read_run(sr.train(baseline, data, "baseline", config, runs=tmp_path)).folder == folder


def test_a_home_that_cannot_be_written_does_not_stop_an_evaluation(baseline, data, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path / "file"))
    assert len(sr.evaluate(baseline, data.test, 2, metrics=())) == 2
    with pytest.raises(OSError, match="Cannot write"):
        sr.evaluate(baseline, data.test, 2, metrics=(), cache=tmp_path / "file")


@pytest.mark.parametrize(("seconds", "file"), [(0, "checkpoint.pt"), (60, "model.safetensors")])
def test_a_full_disk_is_named_and_leaves_no_litter(baseline, data, config, tmp_path, monkeypatch, seconds, file):
    monkeypatch.setattr(runs, "CHECKPOINT_SECONDS", seconds)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot write {tmp_path}/baseline-.*/{file}"):
            sr.train(baseline, data, "baseline", config, runs=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path.name for path in tmp_path.glob("*/*")} <= {".lock"}


@pytest.mark.parametrize("length", [0, 10, 5000])
def test_a_truncated_checkpoint_gives_a_fresh_start_and_scratch_is_cleaned(baseline, data, config, tmp_path, length):
    expected = sr.train(baseline, data, "baseline", config)
    folder = tmp_path / sr.read_run(expected).folder.name
    (folder / f"{storage.SCRATCH}killed").mkdir(parents=True)
    torch.save({"model": baseline.state_dict()}, folder / "checkpoint.pt")
    os.truncate(folder / "checkpoint.pt", length)
    assert model_digest(sr.train(baseline, data, "baseline", config, runs=tmp_path)) == model_digest(expected)
    assert {path.name for path in folder.iterdir()} - {".lock"} == {"run.json", "model.safetensors"}


def test_damaged_rows_are_computed_again(baseline, data, tmp_path):
    rows = sr.evaluate(baseline, data.test, 2, metrics=(), cache=tmp_path)
    os.truncate(next(tmp_path.glob("*/*.json")), 20)
    assert sr.evaluate(baseline, data.test, 2, metrics=(), cache=tmp_path).equals(rows)


def test_copies_share_their_keys(baseline, data, tmp_path, computed):
    sr.evaluate(baseline, data.test, 3, metrics=(), cache=tmp_path)
    moved = sr.load_dataset(shutil.copytree(data.test.root, tmp_path / "data"))
    for model in (copy.deepcopy(baseline).train(), sr.load_model(sr.read_run(baseline).folder)):
        sr.evaluate(model, moved.test, 3, metrics=(), cache=tmp_path)
    assert len(computed) == 1


def test_two_layers_that_are_alike_have_their_own_rows(data, tmp_path):
    model, options = toys.vit(num_classes=8), {"method": "gradcam", "metrics": ["boxes"], "cache": tmp_path}
    first, second = (sr.evaluate(model, data.test, 2, layer=block.norm1, **options) for block in model.blocks)
    assert not first.equals(second)
