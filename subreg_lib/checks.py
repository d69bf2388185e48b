"""Refusing bad arguments with a message that names the cause."""

from collections.abc import Collection
from difflib import get_close_matches


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices; a long list of them is cut to the closest."""
    if isinstance(name, str) and name in choices:
        return
    if len(choices) <= 12:
        raise ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    close = get_close_matches(str(name), list(choices))
    raise ValueError(f"Unknown {kind} {name!r}." + (f" Did you mean {' or '.join(close)}?" if close else ""))


def check_range(name: str, value: float | None, low: float, high: float = float("inf")) -> None:
    """Refuse a number outside [low, high], or NaN. None stands for a default and passes."""
    if value is not None and not low <= value <= high:
        allowed = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")
