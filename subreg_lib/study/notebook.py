"""The first call of every notebook: turns its parameters, however papermill passed them, into a Study."""

import ast
from contextlib import suppress
from typing import Any

import seaborn as sns
import yaml
from IPython import get_ipython

from subreg_lib.checks import check_choice
from subreg_lib.study.study import Study

INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds


def _assigned(source: str) -> set[str]:
    with suppress(SyntaxError):  # an earlier slip in an interactive session
        names = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
        return {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return set()


def check_parameters(cells: list[str]) -> None:
    """Refuse an injected parameter that no earlier cell declares; papermill only warns about it."""
    declared: set[str] = set()
    for source in cells:
        if source.startswith(INJECTED) and declared:
            for name in sorted(_assigned(source)):
                check_choice("notebook parameter", name, sorted(declared))
        declared |= _assigned(source)


def open_study(
    profile: str, data_dir: str | None, model_name: str | None, seed: int | str, settings: dict[str, Any] | str
) -> Study:
    """`settings` applies to every run, as a dict or as the YAML text of one."""
    if shell := get_ipython():
        check_parameters(shell.history_manager.input_hist_parsed)
    if isinstance(settings, str):
        with suppress(yaml.YAMLError):
            settings = yaml.safe_load(settings) or {}
    if not isinstance(settings, dict):
        raise ValueError(f"settings must be a mapping such as {{epochs: 3, lr: 1e-4}}, not {settings!r}.")
    sns.set_theme(style="whitegrid", palette="colorblind", font_scale=0.85)
    chosen = {"seed": seed} | ({"model": model_name} if model_name else {}) | settings
    return Study(profile, str(data_dir) if data_dir else None, **chosen)
