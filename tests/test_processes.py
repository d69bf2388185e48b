"""Several processes at once, and processes that are killed."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import subreg_lib as sr
from subreg_lib import evaluation, loop, parallel
from subreg_lib.models.loading import model_digest
from tests.toys import ROOT

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def job(baseline, chosen, settings, out):
    """What each process does: its gradients at every step of a short training, and an evaluation."""
    model, data, gradients = sr.load_model(baseline), sr.load_dataset("smoke"), {}
    few = replace(data, train=replace(data.train, records=[data.train.records[i] for i in chosen]))

    def record(optimizer, *_):
        gradients.setdefault(method, []).append(
            torch.cat([p.grad.flatten() for g in optimizer.param_groups for p in g["params"]])
        )

    with register_optimizer_step_pre_hook(record):
        for method in ("subr", "mirror"):
            history = sr.read_run(sr.train(model, few, method, sr.Config(**settings), runs=out)).history
            history.loc[1:, history.columns.str.startswith("val_")] = None  # rounded weights can reorder a near tie
            gradients[f"{method} history"] = torch.tensor(history.fillna(-1).to_numpy())
            gradients["passed"] = gradients.get("passed", torch.tensor(history.get("passed", history.loss)[1]))
    options = {"search": "draft", "shard": True, "cache": False}
    rows = [
        sr.evaluate(model.double(), data.train, limit, **options).to_dict("list") for limit in (3, 21)
    ]  # one batch, three
    torch.save((gradients, rows), f"{out}/{os.environ.get('RANK', 0)}.pt")


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with this process on the CPU")
def test_two_processes_give_ones_gradients_and_rows_even_when_one_has_no_sample_through_the_gate(
    baseline, data, config, tmp_path
):
    # Three images in batches of two: one step has a process fail the gate, and another leaves one idle.
    rows = sr.evaluate(baseline, data.train, metrics=(), precision="float32")
    chosen = [
        int(rows[rows.correct].probability.idxmax()),
        *map(int, rows[~rows.correct].probability.nlargest(2).index),
    ]
    config = config.replace(epochs=3, batch_size=2, search="draft", min_crop=1.0, threshold=0.05, lr=1e-5, val_limit=5)
    arguments = [str(sr.read_run(baseline).folder), chosen, config.model_dump()]
    script = tmp_path / "job.py"
    script.write_text(f"from tests.test_processes import job\njob(*{arguments!r}, {str(tmp_path / 'two')!r})")
    subprocess.run([*TORCHRUN, "--nproc-per-node=2", script], check=True, timeout=180, env=os.environ | ON_CPU)
    job(*arguments, tmp_path / "one")

    gradients, rows = torch.load(tmp_path / "one/0.pt")
    assert (len(gradients["subr"]), float(gradients["passed"])) == (6, pytest.approx(1 / 3))
    for rank in (0, 1):
        own_gradients, own_rows = torch.load(tmp_path / f"two/{rank}.pt")
        torch.testing.assert_close(own_gradients, gradients, atol=2e-5, rtol=1e-3)
        for a, b in zip(own_rows, rows, strict=True):
            pd.testing.assert_frame_equal(pd.DataFrame(a), pd.DataFrame(b), atol=1e-5)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a GPU for each process")
def test_the_setting_processes_shares_the_work_with_a_local_loss_and_a_parameter_that_has_no_gradient(
    precise, data, config, tmp_path, monkeypatch
):
    model = copy.deepcopy(precise)
    model.mask_token = torch.nn.Parameter(torch.ones(3, 3))

    def small_logits(model, images, labels):
        return model(images).square().mean()

    alone = sr.read_run(sr.train(model, data, small_logits, config, runs=tmp_path / "one"))
    rows = sr.evaluate(precise, data.test, 12, cache=False)
    monkeypatch.setattr(loop, "training_batches", None)  # this process must not do the work
    monkeypatch.setattr(evaluation, "_rows", None)
    trained = sr.train(model, data, small_logits, config.replace(processes=2), runs=tmp_path / "two")
    shared = sr.read_run(trained)
    assert shared.folder.name == alone.folder.name
    pd.testing.assert_frame_equal(shared.history.filter(like="loss"), alone.history.filter(like="loss"), atol=1e-3)
    assert (trained.mask_token == 1).all()
    again = sr.evaluate(precise, data.test, 12, cache=False, config=sr.Config(processes=2))
    pd.testing.assert_frame_equal(again, rows, atol=1e-6)


def test_more_processes_than_gpus_share_them(monkeypatch):
    for name, value in {"is_available": True, "device_count": 2, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert parallel.own_device() == torch.device("cuda:1")


def start(code, home):
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"SUBREG_HOME": str(home)})


def test_two_callers_of_one_run_train_it_once_and_a_fresh_home_gets_the_same_results(tmp_path):
    code = """
import os
import torch
import subreg_lib as sr
from subreg_lib import storage, training
fit = training.fit
training.fit = lambda *a: (storage.home() / f"fitted-{os.getpid()}").touch() or fit(*a)
config = sr.Config.from_profile("smoke", epochs=2)
torch.manual_seed(0)
sr.train(sr.load_model(config.model, **config.model_options), sr.load_dataset("smoke"), "baseline", config)
"""
    assert [caller.wait() for caller in [start(code, tmp_path / name) for name in "aab"]] == [0, 0, 0]
    assert len(list(tmp_path.glob("a/fitted-*"))) == 1
    (a,), (b,) = (tmp_path.glob(f"{name}/runs/*") for name in "ab")
    assert (a.name, model_digest(sr.load_model(a))) == (b.name, model_digest(sr.load_model(b)))


def test_a_killed_evaluation_resumes_where_it_was(baseline, data, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "GPU_BATCH", evaluation.CPU_BATCH)
    code = f"""
import os, signal, subreg_lib as sr
from subreg_lib import evaluation
evaluation.GPU_BATCH, rows, calls = 10, evaluation._rows, []
evaluation._rows = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if calls else calls.append(1) or rows(*a)
model = sr.load_model({str(sr.read_run(baseline).folder)!r})
sr.evaluate(model, sr.load_dataset("smoke").test, 14, cache={str(tmp_path)!r})
"""
    assert start(code, os.environ["SUBREG_HOME"]).wait() == -9
    unbroken, rows, sizes = sr.evaluate(baseline, data.test, 14, cache=False), evaluation._rows, []
    monkeypatch.setattr(evaluation, "_rows", lambda net, part, *rest: sizes.append(len(part)) or rows(net, part, *rest))
    assert sr.evaluate(baseline, data.test, 14, cache=tmp_path).equals(unbroken)
    assert sizes == [4]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_loader_workers_change_no_row(baseline, data):
    assert sr.evaluate(baseline, data.train, metrics=(), workers=1, cache=False).equals(
        sr.evaluate(baseline, data.train, metrics=())
    )
