import copy
import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
import timm
import torch
from safetensors.torch import load_file

import subreg_lib as sr
from subreg_lib import training
from subreg_lib.config import PROFILES, RUNS
from subreg_lib.models.loading import model_digest
from subreg_lib.models.prompts import add_prompts
from subreg_lib.objective import REGULARISERS
from tests import toys


def same_outputs(a, b):
    images = toys.pictures(2, a.pretrained_cfg["input_size"][1:])
    return torch.equal(a(images), b(images))


def test_training_learns_and_leaves_its_input_and_the_random_state_alone(start, data, config, tmp_path):
    before, state = model_digest(start), torch.get_rng_state()
    model = sr.train(start, data, "baseline", config.replace(epochs=6, lr=3e-3), runs=tmp_path)
    run = sr.read_run(model)
    assert run.history.cross_entropy[6] < run.history.cross_entropy[1] - 0.05
    assert (model_digest(start), model.num_classes, model.training) == (before, 8, False)
    assert torch.equal(torch.get_rng_state(), state)
    assert (run.record["format"], run.config.epochs, run.record["versions"]["torch"]) == (
        1,
        6,
        version("torch"),
    )


@pytest.mark.parametrize("method", [*REGULARISERS, "subr+mirror"])
def test_each_method_trains_and_repeats_exactly(baseline, data, config, tmp_path, method):
    first, second = (sr.train(baseline, data, method, config, runs=tmp_path / name) for name in "ab")
    assert model_digest(first) == model_digest(second)
    assert not same_outputs(first, sr.train(baseline, data, "baseline", config))
    history = sr.read_run(first).history
    names = {"masked": "mirror", "augmented": "consistency"}.get(method, method).split("+")
    assert all(name in history and f"val_{name}" in history for name in names)


@pytest.mark.parametrize("method", ["baseline", "cgc", "subr"])
@pytest.mark.parametrize("tuning", ["linear", "mlp", "shallow", "deep"])
def test_a_tuning_mode_trains_only_its_parts_and_reloads(baseline, data, config, tuning, method):
    model = sr.train(baseline, data, method, config.replace(tuning=tuning, threshold=0.05))
    before, after = baseline.state_dict(), model.state_dict()
    changed = {name for name in after if name not in before or not torch.equal(before[name], after[name])}
    prompts = {"shallow": 1, "deep": 2}.get(tuning, 0)
    assert {name for name in changed if not name.startswith("head")} == {
        f"blocks.prompts{i}.tokens" for i in range(prompts)
    }
    assert len(changed) > prompts
    loaded = sr.load_model(sr.read_run(model).folder)
    assert same_outputs(loaded, model)
    assert model_digest(loaded) == model_digest(model)


@pytest.mark.parametrize(("deep", "std"), [(False, 0.02), (True, 1.0)])
def test_prompts_start_at_the_scale_that_trains(deep, std):
    add_prompts(model := toys.vit(), 200, deep=deep)
    assert model.blocks.prompts0.tokens.std().item() == pytest.approx(std, rel=0.1)


def test_a_prompt_run_from_a_public_checkpoint_stores_only_prompts_and_head(data, config, monkeypatch):
    create = timm.create_model

    def checkpoint(name, pretrained, **options):
        torch.manual_seed(0 if pretrained else 1)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", checkpoint)
    public = sr.load_model("deit_tiny_distilled_patch16_224", **toys.SMALL)
    model = sr.train(public, data, "baseline", config.replace(tuning="shallow"))
    folder = sr.read_run(model).folder
    heads = {f"{head}.{part}" for head in ("head", "head_dist") for part in ("weight", "bias")}
    assert set(load_file(folder / "model.safetensors")) == {"blocks.prompts0.tokens", *heads}
    assert same_outputs(sr.load_model(folder), model)


def test_a_cnn_trains_at_any_size_and_a_probe_keeps_its_batch_statistics(data, config):
    cnn = sr.load_model("test_resnet", pretrained=False, img_size=48)
    model = sr.train(cnn, data, "baseline", config.replace(tuning="mlp"))
    assert torch.equal(model.bn1.running_mean, cnn.bn1.running_mean)
    loaded = sr.load_model(sr.read_run(model).folder)
    assert same_outputs(loaded, model)
    assert sr.explain(loaded, data.test[0].picture, method="gradcam").heatmap.shape == (48, 48)


def test_two_phases(baseline, data, config):
    history = sr.read_run(sr.train(baseline, data, "cgc", config.replace(epochs=2, plain_epochs=1))).history
    assert history.cgc.notna().tolist() == [False, False, True]


def test_a_finished_run_is_reused_until_something_it_depends_on_changes(baseline, data, config, tmp_path, monkeypatch):
    data = sr.load_dataset(shutil.copytree(data.train.root, tmp_path / "data"))

    def folder(model=baseline, method="gc", **settings):
        return sr.read_run(sr.train(model, data, method, config.replace(**settings), runs=tmp_path)).folder

    first = folder()
    with monkeypatch.context() as patch:
        patch.setattr(training, "fit", None)
        assert folder() == folder(subr_weight=9, search_limit=1) == folder(sr.load_model(sr.read_run(baseline).folder))
    nudged = copy.deepcopy(baseline)
    nudged.head.bias.data += 1e-3
    others = [folder(seed=1), folder(gc_weight=1), folder(gc_shrink=True), folder(nudged), folder(method="cgc")]
    shutil.copy(data.train.root / data.test.records[0].name, data.train.root / data.train.records[0].name)
    assert len({first, *others, folder()}) == 7


def test_a_run_killed_mid_epoch_resumes_to_the_same_weights(baseline, data, config, tmp_path):
    config = config.replace(epochs=2, batch_size=12)
    script = f"""
import os, signal, subreg_lib as sr
from subreg_lib import runs
runs.CHECKPOINT_SECONDS, save = 0, runs.Checkpoint.save_if_due
runs.Checkpoint.save_if_due = lambda self, at: save(self, at) or at.step == 7 and os.kill(os.getpid(), signal.SIGKILL)
model = sr.load_model({str(sr.read_run(baseline).folder)!r})
sr.train(model, sr.load_dataset("smoke"), "subr", sr.Config(**{config.model_dump()}), runs={str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    (folder,) = tmp_path.iterdir()
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["state"]["step"] == 7
    with pytest.raises(FileNotFoundError, match="has not finished"):
        sr.load_model(folder)
    resumed, unbroken = (
        sr.train(baseline, data, "subr", config, runs=tmp_path),
        sr.train(baseline, data, "subr", config),
    )
    assert sr.read_run(resumed).folder == folder
    assert model_digest(resumed) == model_digest(unbroken)
    assert sr.read_run(resumed).history.equals(sr.read_run(unbroken).history)


def test_a_model_built_outside_subreg_is_never_rebuilt_wrongly(data, config):
    options = {"embed_dim": 24, "depth": 1, "num_heads": 2}  # the head count changes no weight's shape
    model = sr.train(
        timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, **options),
        data,
        "baseline",
        config.replace(lr=0.05),
    )
    for wrong in ({}, options | {"num_heads": 12}):
        with pytest.raises(ValueError, match="timm keywords it was built with"):
            sr.load_model(sr.read_run(model).folder, **wrong)
    assert same_outputs(sr.load_model(sr.read_run(model).folder, **options), model)


def test_a_stored_run_of_format_1_opens():
    folder = toys.ROOT / "tests" / "fixtures" / "run_format_1"
    model, run = sr.load_model(folder, device="cpu"), sr.read_run(folder)
    assert (run.config.tuning, list(run.history.index), len(model.pretrained_cfg["label_names"])) == ("deep", [0, 1], 8)
    image = (0.37 * torch.arange(3 * 32 * 32.0, dtype=torch.float64)).sin().view(1, 3, 32, 32).float()
    assert model(image)[0].tolist() == pytest.approx(run.record["model"]["probe"], abs=1e-5)


def test_a_newer_or_damaged_run_is_refused(baseline, tmp_path):
    folder = shutil.copytree(sr.read_run(baseline).folder, tmp_path / "run")
    (folder / "model.safetensors").write_bytes(b"half")
    with pytest.raises(ValueError, match="is damaged"):
        sr.load_model(folder)
    (folder / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="run format 2"):
        sr.load_model(folder)


def test_an_epoch_with_nothing_through_the_gate_says_why(baseline, data, config):
    with pytest.raises(RuntimeError, match=r"No sample passed .* 0% also above min_confidence=1\.0"):
        sr.train(baseline, data, "subr", config.replace(min_confidence=1))


def test_a_loss_that_is_not_finite_stops_training(baseline, data, config):
    with pytest.raises(FloatingPointError, match="loss is not finite at step 2"):
        sr.train(baseline, data, "baseline", config.replace(lr=1e30))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sr.load_model("deit_tiny_pach16_224"), "Unknown model .* Did you mean deit_tiny_patch16_224"),
        (lambda: sr.load_model("deit_tiny_patch16_224.fb_in2k"), "Choose from: deit_tiny_patch16_224.fb_in1k"),
        (lambda: sr.load_model("runs/nothing"), "no run folder at runs/nothing"),
        (lambda: sr.load_model("deit_tiny_patch16_224", pretrained=False, colour=1), "cannot build .*colour"),
        (lambda: sr.load_model("deit_tiny_patch16_224", img_size=100_000), "image size must be between"),
        (lambda: sr.Config(epoch=2), "Unknown setting 'epoch'. Did you mean epochs"),
        (lambda: sr.Config.from_profile("demo", method="gc"), "Unknown setting 'method'"),
        (lambda: sr.Config(epochs=0), "Bad setting epochs=0"),
        (lambda: sr.Config(lr="nan"), "Bad setting lr"),
        (lambda: sr.Config.from_profile("cub"), "Unknown profile 'cub'"),
        (lambda: sr.train(toys.vit(), sr.load_dataset("smoke"), "sub"), "Unknown training method 'sub'"),
    ],
)
def test_errors_are_one_short_line_that_names_the_cause(call, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message) as caught:
        call()
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 220


def test_config_is_frozen_converts_text_and_layers_its_sources():
    config = sr.Config.from_profile("demo", "baseline", lr="1e-4", gc_shrink="false")
    assert (config.lr, config.gc_shrink) == (1e-4, False)
    with pytest.raises(ValueError, match="frozen"):
        config.lr = 1
    vit_b = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
    schedules = [
        sr.Config.from_profile("cub200", run, **model)
        for model in ({}, {"model": vit_b})
        for run in ("cgc", "vpt_deep")
    ]
    assert [(c.epochs, c.batch_size) for c in schedules] == [(10, 32), (20, 32), (7, 64), (7, 64)]
    assert [sr.Config.from_profile("imagenet100", run).epochs for run in ("baseline", "subr", "gc")] == [5, 5, 10]


def test_every_profile_names_real_models_and_valid_runs():
    for profile, table in PROFILES.items():
        for model in table["models"]:
            assert profile == "smoke" or model in timm.list_pretrained()
            assert all(sr.Config.from_profile(profile, run, model=model).model == model for run in RUNS)
