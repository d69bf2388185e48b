"""A notebook's parameters, however papermill passed them."""

import ast
from contextlib import suppress
from typing import Any

lazy import yaml

from subreg_lib.checks import check_choice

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


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """A dict, or the YAML text of one."""
    if isinstance(value, str):
        with suppress(yaml.YAMLError):
            value = yaml.safe_load(value) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a mapping such as {{epochs: 3, lr: 1e-4}}, not {value!r}.")
    return value
