"""A notebook's code, run in this process: quicker than a kernel, and its variables can be looked at."""

import nbformat

from tests.toys import ROOT


def run(number, **parameters):
    (path,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    variables = {}
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code":
            exec(compile(cell.source, f"<{path.stem} {cell.id}>", "exec"), variables)
            variables |= parameters if "parameters" in cell.metadata.get("tags", ()) else {}
    return variables


def redraw(profile, monkeypatch):
    """Notebook 11's tables by name. Its figures are made, but not rendered."""
    from subreg_lib.study import Notebook, plots, tables

    found = {}

    def keep(self, item, name=None):
        if isinstance(item, tables.Table):
            found[item.name] = item
        else:
            plots.plt.close(item)

    with monkeypatch.context() as patch:
        patch.setattr(Notebook, "show", keep)
        run("11", profile=profile)
    return found
