import copy
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import papermill
import pytest
import traitlets.config

import subreg_lib as sr
from notebooks import cli
from subreg_lib.config import PROFILES
from subreg_lib.models.heads import name_classes
from subreg_lib.study import notebook as shared
from tests.toys import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")  # Jupyter's own


def on_smoke(source, folder):
    papermill.execute_notebook(source, target := folder / source.name, {"profile": "smoke"}, prepare_only=True)
    return target


def nbval(folder):
    """Committed outputs are the demo's, so it is the notebooks' assertions that nbval checks."""
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "-q", "-p", "no:cacheprovider"]
    offline = {"HF_HUB_OFFLINE": "1", "SUBREG_HOME": str(folder / "home")}
    return subprocess.run(command, cwd=folder, env=os.environ | offline, capture_output=True, text=True, check=False)


def test_every_notebook_passes_nbval_on_smoke(tmp_path):
    for source in NOTEBOOKS:
        on_smoke(source, tmp_path)
    result = nbval(tmp_path)
    cells = sum(cell.cell_type == "code" for path in tmp_path.glob("*.ipynb") for cell in nbformat.read(path, 4).cells)
    assert result.returncode == 0, result.stdout
    assert f"{cells} passed" in result.stdout
    figures = {path.name for path in (tmp_path / "home/out/smoke/figures").iterdir()}
    tables = [f"a_table{n}" for n in (1, 2, 3, 4)] + ["b_table1", "b_table2"]
    assert {f"{name}.{suffix}" for name in tables for suffix in ("csv", "md", "tex", "png")} <= figures
    assert {"a_figure1.jpg", "a_figure3.jpg", "b_figure1.jpg", "b_figure5.jpg"} <= figures


def test_nbval_fails_on_a_broken_metric(tmp_path):
    notebook = nbformat.read(path := on_smoke(NOTEBOOKS[0], tmp_path), 4)
    sabotage = "import subreg_lib.metrics.overlap as m; m.iou = lambda a, b: 2.0"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(sabotage))
    nbformat.write(notebook, path)
    result = nbval(tmp_path)
    assert result.returncode == 1
    assert "AssertionError" in result.stdout


def test_a_misspelt_parameter_fails_and_is_named(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown notebook parameter 'epocs'"):
        papermill.execute_notebook(
            NOTEBOOKS[3], tmp_path / "out.ipynb", {"profile": "smoke", "epocs": 1}, progress_bar=False
        )


def test_a_notebook_runs_alone_from_anywhere_with_text_parameters_and_few_log_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path / "home"))
    given = {"profile": "smoke", "seed": "1", "subr_weight": "1e-2", "settings": "{gc_shrink: false, lr: 2e-3}"}
    ran = papermill.execute_notebook(NOTEBOOKS[3], tmp_path / "out.ipynb", given, cwd=tmp_path, progress_bar=False)
    config = json.loads(next(tmp_path.glob("home/out/smoke/results/*/seed1/subr/run.json")).read_text())["config"]
    assert (config["seed"], config["subr_weight"], config["lr"]) == (1, 0.01, 0.002)
    outputs = [output for cell in ran.cells for output in cell.get("outputs", ())]
    assert sum(output.get("name") == "stderr" for output in outputs) < 5
    assert "widget" not in json.dumps([list(output.get("data", ())) for output in outputs])

    published = cli.with_outputs(tmp_path / "out.ipynb", NOTEBOOKS[3])
    assert [cell.source for cell in published.cells] == [cell.source for cell in nbformat.read(NOTEBOOKS[3], 4).cells]
    assert "papermill" not in json.dumps([cell.metadata for cell in published.cells])
    with pytest.raises(ValueError, match="has changed since it was run"):
        cli.with_outputs(tmp_path / "out.ipynb", shutil.copy(NOTEBOOKS[2], tmp_path / "other.ipynb"))


def test_make_audit_ignores_what_was_saved_in_the_notebook_and_writes_a_page_in_which_names_stay_text(
    baseline, data, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path / "home"))
    saved = nbformat.read(NOTEBOOKS[12], 4)
    saved.cells[1].source += "\nlabels = False"
    saved.cells.insert(4, nbformat.v4.new_code_cell("raise SystemError"))
    nbformat.write(saved, tmp_path / NOTEBOOKS[12].name)
    monkeypatch.setattr(cli, "NOTEBOOKS", tmp_path)
    model = copy.deepcopy(baseline)
    name_classes(model, names := ["<img src=x onerror=1> $a$", *data.classes[1:]])
    for record in data.test.records:
        (folder := tmp_path / "my birds/test" / names[record.label]).mkdir(parents=True, exist_ok=True)
        shutil.copy(data.test.root / record.name, folder)
    given = [
        "--data",
        tmp_path / "my birds",
        "--model",
        sr.export(model, tmp_path / "model"),
        "--options",
        "{limit: 8}",
    ]
    monkeypatch.setattr(sys, "argv", ["cli", "audit", *map(str, given)])
    cli.main()
    printed = capsys.readouterr()
    assert ("It is right on" in printed.out, "Leaving out 1 cell" in printed.err) == (True, True)
    assert "No repair" in printed.out
    page = Path(printed.out.split("The report is ")[1].strip()).read_text()
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page.replace('"', "")
    assert re.findall(r'(?:src|href)="(?!data:)', page) == []


def test_the_audits_defaults_are_those_in_its_notebook_and_all_its_cells_are_run():
    exec((notebook := nbformat.read(NOTEBOOKS[12], 4)).cells[1].source, {}, defaults := {})
    assert (defaults, cli.as_shipped(NOTEBOOKS[12])) == (cli.AUDIT_DEFAULTS, notebook)


def test_make_lab_serves_the_whole_checkout_and_saves_the_explorer_as_its_picture():
    assert "--config notebooks/lab_config.py" in subprocess.check_output(["make", "-n", "lab"], cwd=ROOT, text=True)
    lab = runpy.run_path(str(ROOT / "notebooks/lab_config.py"), {"get_config": traitlets.config.Config})
    assert lab["c"].ServerApp.root_dir == str(ROOT)
    explorer, other = {lab["WIDGET"]: {}, "image/jpeg": ""}, {lab["WIDGET"]: {}}
    cells = [{"outputs": [{"data": explorer}, {"data": other}, {"text": ""}]}, {"source": "prose"}]
    lab["c"].FileContentsManager.pre_save_hook(model={"type": "notebook", "content": {"cells": cells}}, path="")
    lab["c"].FileContentsManager.pre_save_hook(model={"type": "file", "content": "text"}, path="")
    assert (list(explorer), list(other)) == (["image/jpeg"], [lab["WIDGET"]])


@pytest.mark.parametrize(("in_lab", "folder"), [(True, ROOT), (False, ROOT / "notebooks")])
def test_in_jupyterlab_paths_start_from_the_checkout(in_lab, folder, monkeypatch):
    shell = SimpleNamespace(history_manager=SimpleNamespace(input_hist_parsed=[]))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(shared, "watched", lambda: in_lab)
    monkeypatch.chdir(ROOT / "notebooks")
    shared.Notebook("smoke")
    assert Path.cwd() == folder


def test_the_demo_profile_runs_every_notebook():
    assert PROFILES["demo"]["notebooks"] == [path.name[:2] for path in NOTEBOOKS]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_committed_notebook_has_one_parameters_cell_and_its_demo_outputs(path):
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.metadata.get("tags") for cell in code] == [["parameters"]] + [None] * (len(code) - 1)
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert code[1].outputs[-1].data["text/plain"].startswith(("Notebook(demo:", "Dataset(8 classes, 344 train"))


def test_each_method_notebook_trains_evaluates_and_compares_in_cells_of_its_own():
    code = {
        path.name[:2]: [c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code"] for path in NOTEBOOKS
    }
    for number in (f"0{n}" for n in range(2, 10)):
        assert all(f"sr.{call}(" in "".join(code[number]) for call in ("train", "evaluate", "compare")), number
    experiments = [source for cells in code.values() for source in cells[2:]]  # after the parameters and the imports
    assert len(set(experiments)) >= len(experiments) - 1
