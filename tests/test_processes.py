"""Several processes at once, and processes that are killed."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import subreg_lib as sr
from subreg_lib import evaluation, training
from subreg_lib.models.loading import model_digest
from subreg_lib.study import Study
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
    options = {"search": "draft", "precision": "float32", "shard": True}
    rows = [sr.evaluate(model, data.train, limit, **options).to_dict("list") for limit in (3, 21)]  # one batch, three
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
def test_a_study_hands_its_steps_to_several_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path))
    monkeypatch.setattr(training, "_fit", None)  # this process must find everything done
    monkeypatch.setattr(evaluation, "_rows", None)
    study = Study("smoke", processes=2, epochs=1)
    rows = study.evaluate(run := study.train("baseline"), "smdl", 12, metrics=["overlap"])
    assert len(rows) == len(pd.read_csv(run.folder / "smdl.csv")) == 12


def start(code, home):
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"SUBREG_HOME": str(home)})


def test_two_callers_of_one_run_train_it_once_and_a_fresh_home_gets_the_same_results(tmp_path):
    code = """
import os
from subreg_lib import storage, training
from subreg_lib.study import Study
fit = training._fit
training._fit = lambda *a: (storage.home() / f"fitted-{os.getpid()}").touch() or fit(*a)
study = Study("smoke", epochs=2)
study.search_scores(study.train("baseline"))
"""
    assert [caller.wait() for caller in [start(code, tmp_path / name) for name in "aab"]] == [0, 0, 0]
    assert len(list(tmp_path.glob("a/fitted-*"))) == 1
    a, b = (next(tmp_path.glob(f"{name}/out/smoke/results/*/seed0/baseline")) for name in "ab")
    assert (a / "smdl.csv").read_bytes() == (b / "smdl.csv").read_bytes()
    (run,) = tmp_path.glob("a/runs/*")
    assert model_digest(sr.load_model(run)) == json.loads((b / "run.json").read_text())["weights"]


def test_a_killed_evaluation_resumes_where_it_was(baseline, data, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "GPU_BATCH", evaluation.CPU_BATCH)
    code = f"""
import os, signal, subreg_lib as sr
sr.evaluation.GPU_BATCH, rows, calls = 10, sr.evaluation._rows, []
sr.evaluation._rows = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if calls else calls.append(1) or rows(*a)
model = sr.load_model({str(sr.read_run(baseline).folder)!r})
sr.evaluate(model, sr.load_dataset("smoke").test, 14, cache={str(tmp_path)!r})
"""
    assert start(code, os.environ["SUBREG_HOME"]).wait() == -9
    unbroken, rows, sizes = sr.evaluate(baseline, data.test, 14), evaluation._rows, []
    monkeypatch.setattr(evaluation, "_rows", lambda net, part, *rest: sizes.append(len(part)) or rows(net, part, *rest))
    assert sr.evaluate(baseline, data.test, 14, cache=tmp_path).equals(unbroken)
    assert sizes == [4]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_loader_workers_change_no_row(baseline, data):
    assert sr.evaluate(baseline, data.train, metrics=(), workers=1).equals(
        sr.evaluate(baseline, data.train, metrics=())
    )
