"""The library works away from the checkout. Its dependencies are this environment's."""

import os
import subprocess
import sys

import pytest

from tests.toys import ROOT

SESSION = """
import os, subreg_lib as sr
assert sr.__file__.startswith(os.environ["PYTHONPATH"])
config, data = sr.Config.from_profile("smoke", threshold=0.01, search="draft"), sr.load_dataset("smoke")
model = sr.train(sr.load_model(config.model, **config.model_options), data, "subr", config)
assert sr.read_run(model).folder.is_relative_to(os.environ["HOME"])
assert len(sr.explain(model, data.test[0].picture).order) == 16
assert sr.evaluate(model, data.test, 2).stability.notna().all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_explains_trains_and_evaluates(source, tmp_path):
    pip, package = [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, package], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)
    away = {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path), "SUBREG_HOME": ""}
    assert (
        subprocess.run([sys.executable, "-c", SESSION], cwd=tmp_path, env=os.environ | away, check=False).returncode
        == 0
    )
