"""How `make lab` sets up JupyterLab."""

from pathlib import Path
from typing import Any

WIDGET = "application/vnd.jupyter.widget-view+json"


def keep_stills(model: dict[str, Any], **_: Any) -> None:
    """A widget dies with its kernel, and would reopen as an error. One that has a picture is saved as that."""
    for cell in model["content"]["cells"] if model["type"] == "notebook" else ():
        for output in cell.get("outputs", ()):
            if "image/jpeg" in output.get("data", ()):
                output["data"].pop(WIDGET, None)


c = globals()["get_config"]()  # Jupyter puts it there
c.ServerApp.root_dir = str(Path(__file__).resolve().parents[1])  # so that links to the manual resolve
c.FileContentsManager.pre_save_hook = keep_stills
