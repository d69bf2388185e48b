"""What the Makefile runs: a profile's notebooks through papermill, and publishing what they wrote."""

import argparse
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import nbformat
import papermill
import traitlets.config

from subreg_lib.checks import check_choice
from subreg_lib.config import PROFILES
from subreg_lib.storage import CHECKOUT, read_json
from subreg_lib.study.notebook import Notebook
from subreg_lib.study.parameters import as_mapping
from subreg_lib.study.results import PRIVATE, file_name, make_way, output_folder
from subreg_lib.study.run import measure_runs

NOTEBOOKS = CHECKOUT / "notebooks"
SUMMARY = "11"  # reads every model's results, so it runs once
AUDIT = "12"  # has parameters of its own
AUDIT_DEFAULTS = {"labels": True, "limit": 30, "search": "draft", "method": "auto", "settings": {}, "profile": "demo"}
AUDIT_DEFAULTS |= dict.fromkeys(["images", "model", "architecture", "img_size", "classes", "against", "boxes"])


def as_shipped(source: Path) -> Any:
    """The audit's own cells. Those that were added in JupyterLab have random ids."""
    notebook = nbformat.read(source, as_version=4)
    if added := [cell for cell in notebook.cells if cell.source and not cell.id.startswith("audit-")]:
        print(f"Leaving out {len(added)} cell(s) that were added to {source.name}.", file=sys.stderr)
    notebook.cells = [cell for cell in notebook.cells if cell.id.startswith("audit-")]
    return notebook


def _execute(source: Path, target: Path, parameters: dict[str, Any], stdout: TextIO | None = None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.name.startswith(AUDIT):  # users fill it in and save it, which must not change the next audit
        source, parameters = as_shipped(source), AUDIT_DEFAULTS | parameters
    with TemporaryDirectory() as sockets:  # a private folder in place of unencrypted TCP ports
        kernel = traitlets.config.Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
        try:
            papermill.execute_notebook(
                source,
                target,
                parameters,
                progress_bar=False,
                stdout_file=stdout,
                stderr_file=sys.stderr,
                config=kernel,
            )
        except papermill.PapermillExecutionError as error:
            sys.exit(f"{error.ename}: {error.evalue}\nThe traceback is in {target}")


def audit(parameters: dict[str, Any]) -> None:
    """Run notebook 12, which writes the report, and print its verdict."""
    (source,) = NOTEBOOKS.glob(f"{AUDIT}_*.ipynb")
    target = (
        output_folder("audit")
        / f"{file_name(Path(parameters['images']).resolve().name)}-{time.strftime('%Y%m%d-%H%M%S')}.ipynb"
    )
    _execute(source, target, parameters, sys.stdout)
    _report(target)


def _report(target: Path) -> None:
    (cell,) = (cell for cell in nbformat.read(target, as_version=4).cells if cell.id == "audit-verdict")
    print(f"\n{cell.outputs[-1].data['text/plain']}")


def reproduce(
    profile: str, numbers: list[str], models: list[str], parameters: dict[str, Any], *, repeat: bool = False
) -> None:
    """Run the notebooks for each model. With `repeat`, the profile's further seeds come before the summary."""
    by_number = {path.name[:2]: path for path in sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    for number in numbers:
        check_choice("notebook", number, by_number)
    default, repeats = next(iter(PROFILES[profile]["models"])), PROFILES[profile].get("repeats", {})

    def execute(number: str, model: str) -> None:
        source, start = by_number[number], time.monotonic()
        target = output_folder(profile) / "notebooks" / ("" if model == default else file_name(model)) / source.name
        print(f"{source.stem} ({model})", flush=True)
        _execute(
            source, target, {"profile": profile} | ({} if number == AUDIT else {"model_name": model, **parameters})
        )
        print(f"  done in {time.monotonic() - start:.0f} s", flush=True)

    for model in models:
        for number in numbers:
            if number != SUMMARY:
                execute(number, model)
        for seed in repeats.get("seeds", ()) if repeat else ():
            print(f"Seed {seed} ({model})", flush=True)
            measure_runs(Notebook(profile, model_name=model, **parameters | {"seed": seed}), repeats["runs"])
    if SUMMARY in numbers:
        execute(SUMMARY, models[0])
    print(f"Notebooks, results, tables and figures are in {output_folder(profile)}")


def with_outputs(executed: Path, source: Path) -> Any:
    """The source notebook with a run's outputs, less its injected parameters, timings and progress lines."""
    notebook, run = (nbformat.read(path, as_version=4) for path in (source, executed))
    cells, ran = (
        [c for c in book.cells if c.cell_type == "code" and "injected-parameters" not in c.metadata.get("tags", ())]
        for book in (notebook, run)
    )
    if any(cell.metadata.get("papermill", {}).get("status") != "completed" for cell in ran):
        raise ValueError(f"{executed} did not run to its end. Run it again before publishing.")
    if [cell.source for cell in cells] != [cell.source for cell in ran]:
        raise ValueError(f"The code of {source.name} has changed since it was run. Run it again before publishing.")
    for count, (cell, done) in enumerate(zip(cells, ran, strict=True), 1):
        cell.execution_count = count
        cell.outputs = [output for output in done.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            if "image/jpeg" in output.get("data", ()):  # a PIL image comes as both, and the PNG is far larger
                output.data.pop("image/png", None)
            output.update({"execution_count": count} if "execution_count" in output else {})
    return notebook


def publish(profile: str, checkout: Path = CHECKOUT) -> None:
    """Copy results and figures, and for the demo the notebooks, over the committed ones. Private files stay behind."""
    folder = output_folder(profile)
    if not (folder / "results").exists() and not (folder / "figures").exists():
        raise FileNotFoundError(f"There is nothing to publish for {profile}. Run: make reproduce PROFILE={profile}")
    shareable = profile == "demo" and not any(folder.rglob(f"*{PRIVATE}.*"))
    sources = {path: checkout / "notebooks" / path.name for path in folder.glob("notebooks/*.ipynb") if shareable}
    notebooks = {source: with_outputs(path, source) for path, source in sources.items()}
    results, leave = checkout / "data" / "results" / profile, shutil.ignore_patterns(f"*{PRIVATE}.*", ".*")
    for record in folder.glob("results/*/*/*/run.json"):
        target = results / record.parent.relative_to(folder / "results")
        make_way(target, read_json(record))
        shutil.copytree(record.parent, target, ignore=leave, dirs_exist_ok=True)
    if (folder / "figures").exists():
        shutil.copytree(folder / "figures", checkout / "figures" / profile, ignore=leave, dirs_exist_ok=True)
    for source, notebook in notebooks.items():
        nbformat.write(notebook, source)
    print(f"Published {profile}: results, figures and {len(notebooks)} notebooks.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m notebooks.cli", description=__doc__)
    parser.add_argument("command", choices=["reproduce", "publish", "audit"])
    for name, default in {
        "profile": "demo",
        "data": "",
        "model": "",
        "against": "",
        "notebooks": "",
        "seed": "",
        "settings": "",
        "processes": "1",
        "options": "",
    }.items():
        parser.add_argument(f"--{name}", default=default)
    args = parser.parse_args()
    try:
        check_choice("profile", args.profile, PROFILES)
        if args.command == "publish":
            return publish(args.profile)
        if args.command == "audit":
            if not args.data:
                raise ValueError("Give DATA=, the folder or CSV file of your pictures.")
            given = {"images": args.data, "model": args.model or None, "settings": args.settings or {}}
            given["against"] = args.against or None
            return audit(given | as_mapping("OPTIONS", args.options))
        profile = PROFILES[args.profile]
        parameters = {"data_dir": args.data or None, "seed": args.seed or 0, "settings": args.settings or {}}
        parameters["processes"] = args.processes
        numbers = args.notebooks.replace(",", " ").split() or profile["notebooks"]
        models = [args.model] if args.model else list(profile["models"])
        reproduce(args.profile, numbers, models, parameters, repeat=not (args.notebooks or args.seed))
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
