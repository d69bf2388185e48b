"""The first call of every notebook: turns its parameters, however papermill passed them, into a Study or Audit."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

import seaborn as sns
import yaml
from IPython import get_ipython
from pydantic import TypeAdapter, ValidationError

from subreg_lib.checks import check_choice
from subreg_lib.config import Config
from subreg_lib.data.catalog import load_dataset
from subreg_lib.models.heads import class_ids, is_general
from subreg_lib.models.loading import load_model
from subreg_lib.study.audit import Audit, announced_training
from subreg_lib.study.study import Study

INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds
RECIPE = "cub20"  # the profile whose training settings serve for your own data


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


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """A dict, or the YAML text of one."""
    if isinstance(value, str):
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a mapping such as {{epochs: 3, lr: 1e-4}}, not {value!r}.")
    return value


def read_parameters(settings: dict[str, Any] | str) -> dict[str, Any]:
    """Check the notebook's parameters, set the plots' style, and return `settings` as a dict."""
    if shell := get_ipython():
        check_parameters(shell.history_manager.input_hist_parsed)
    sns.set_theme(style="whitegrid", palette="colorblind", font_scale=0.85)
    return as_mapping("settings", settings)


def converted(name: str, value: Any, kind: Any) -> Any:
    """papermill passes `false` and `1e-4` as text."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"Bad notebook parameter {name}={value!r}: {error.errors()[0]['msg']}.") from None


def open_study(
    profile: str,
    data_dir: str | None,
    model_name: str | None,
    seed: int | str,
    settings: dict[str, Any] | str,
    processes: int | str = 1,
) -> Study:
    """`settings` applies to every run."""
    chosen = {"seed": seed} | ({"model": model_name} if model_name else {}) | read_parameters(settings)
    return Study(profile, str(data_dir) if data_dir else None, converted("processes", processes, int), **chosen)


def open_audit(
    images: str | None,
    model: str | None,
    architecture: str | None,
    img_size: int | str | None,
    classes: list[str] | str | None,
    boxes: str | None,
    labels: bool | str,
    limit: int | str,
    search: str | None,
    method: str | None,
    settings: dict[str, Any] | str,
    profile: str,
) -> Audit:
    """Without `images`, the profile's baseline and data stand in. A model that lacks the classes learns them first."""
    settings, limit = read_parameters(settings), converted("limit", limit, int)
    method = None if str(method).lower() == "none" else method
    if images is None:
        if model is not None:
            raise ValueError("Give `images` too: the folder or CSV file of the pictures to audit this model on.")
        study = Study(profile, **settings)
        return Audit(study.train("baseline").model, study.data, study.config, limit, search, method)

    data = load_dataset(str(images), boxes=boxes, labels=converted("labels", labels, bool))
    config = Config.from_profile(RECIPE, **settings)
    if isinstance(classes, str):
        classes = [
            line.strip() for line in Path(classes).expanduser().read_text("utf-8-sig").splitlines() if line.strip()
        ]
    options = settings.get("model_options", {}) | (
        {"img_size": converted("img_size", img_size, int)} if img_size else {}
    )
    network = load_model(model or config.model, architecture=architecture, classes=classes, **options)
    if is_general(network) and not set(data.classes) <= set(class_ids(network) or ()) and len(data.classes) > 1:
        print(f"The model does not know these {len(data.classes)} classes, so it is fine-tuned on them first.")
        network = announced_training(network, data, "baseline", Config.from_profile(RECIPE, "baseline", **settings))
    return Audit(network, data, config, limit, search, method)
