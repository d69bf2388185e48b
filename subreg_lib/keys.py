"""What a stored result depends on, as a short key. Anything that cannot be described gets a new key each time."""

import hashlib
import os
import site
import sysconfig
import uuid
from collections.abc import Mapping
from enum import Enum
from functools import partial
from inspect import getclosurevars
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from subreg_lib.storage import digest

# Installed code is known by its name. A user's own is read, since it changes from one call to the next.
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), f"{Path(__file__).parent}{os.sep}", "<frozen")
# A module's attributes that do not bear on what it computes.
_IDLE = {"training", "pretrained_cfg", "default_cfg", "subreg_run", "subreg_recipe", "feature_info"}


def key(*parts: Any) -> str:
    """Changes with any value in `parts`, at any depth: weights, attributes, hooks, a function's code and globals."""
    try:
        return digest(_describe(parts, {}))
    except RecursionError, ValueError:  # too deep, or a closure that is not filled yet
        return uuid.uuid4().hex[:16]


def _describe(x: Any, seen: dict[int, Any]) -> Any:
    if x is None or isinstance(x, str | int | float):
        return x
    if isinstance(x, os.PathLike | Enum | bytes | range | slice | np.generic | torch.dtype | BuiltinFunctionType):
        return getattr(x, "__name__", repr(x))
    if isinstance(x, ModuleType) and getattr(x, "__file__", _INSTALLED[0]).startswith(_INSTALLED):
        return x.__name__
    if isinstance(x, Tensor):
        flat = x.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return str(x.dtype), x.shape, hashlib.sha256(flat.numpy().data).hexdigest()
    if isinstance(x, np.ndarray):
        return str(x.dtype), x.shape, hashlib.sha256(x.tobytes()).hexdigest()
    if isinstance(x, set | frozenset):
        return sorted(str(_describe(item, seen)) for item in x)
    if isinstance(x, list | tuple):
        return [_describe(item, seen) for item in x]
    if isinstance(x, Mapping):
        return [_describe(item, seen) for item in x.items()]
    if id(x) in seen:
        return seen[id(x)][1]
    # Holding x keeps its id from being used again. A module that comes up again is named by its place, since two
    # layers can be alike in all else.
    seen[id(x)] = x, len(seen)
    description = digest(_describe(_contents(x), seen))
    if not isinstance(x, nn.Module):
        seen[id(x)] = x, description
    return description


def _contents(x: Any) -> Any:
    match x:
        case CodeType():  # without its file and line numbers, which differ between two runs of a notebook
            return x.co_code, x.co_consts, x.co_names
        case FunctionType() if x.__code__.co_filename.startswith(_INSTALLED):
            return x.__module__, x.__qualname__, [cell.cell_contents for cell in x.__closure__ or ()]
        case FunctionType():
            used = {name: x.__globals__[name] for name in _names(x.__code__) if name in x.__globals__}
            return x.__code__, x.__defaults__, x.__kwdefaults__, getclosurevars(x).nonlocals, used
        case MethodType():
            return x.__func__, x.__self__
        case partial():
            return x.func, x.args, x.keywords
        case property():
            return x.fget
        case staticmethod() | classmethod():
            return x.__func__
        case type():  # its methods and constants, and those of its bases
            members = {name: value for name, value in vars(x).items() if _is_own(value) or _is_constant(name, value)}
            return x.__qualname__, members, x.__bases__
        case ModuleType():
            return {name: value for name, value in vars(x).items() if not name.startswith("__")}
        case nn.Module():  # hooks are filed under running numbers, which mean nothing
            state = {k: list(v.values()) if "hook" in k and isinstance(v, dict) else v for k, v in vars(x).items()}
            return type(x), {name: state[name] for name in sorted(state.keys() - {*_IDLE, *getattr(x, "unkeyed", ())})}
    if type(x).__module__ == "builtins" or not hasattr(x, "__dict__") or type(x).__module__.startswith("torch._C"):
        return uuid.uuid4().hex if " at 0x" in repr(x) else repr(x)
    return type(x), vars(x)


def _names(code: CodeType) -> list[str]:
    """The global names that this code, or a function inside it, may read."""
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _is_own(member: Any) -> bool:
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    return isinstance(function, FunctionType) and not function.__code__.co_filename.startswith((*_INSTALLED, "<string"))


def _is_constant(name: str, value: Any) -> bool:
    return not name.startswith("_") and isinstance(value, str | int | float | tuple | list | Tensor)
