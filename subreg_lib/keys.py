"""What a stored result depends on, as a short key. Anything that cannot be described gets a new key each time."""

import dis
import hashlib
import re
import sysconfig
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from subreg_lib.storage import digest

# Installed code is known by its name. A user's own is read, since it changes from one call to the next.
_FOLDERS = (re.escape(str(folder)) for folder in (sysconfig.get_path("stdlib"), Path(__file__).parent))
_INSTALLED = re.compile(rf"({'|'.join(_FOLDERS)}|.*-packages)[/\\]|<frozen")
# A module's attributes that do not bear on what it computes.
_IDLE = {"training", "pretrained_cfg", "default_cfg", "subreg_run", "subreg_recipe", "feature_info"}


def key(*parts: Any) -> str:
    """Changes with any value in `parts`, at any depth: weights, attributes, hooks, a function's code and globals."""
    try:
        return digest(_describe(parts, {}))
    except Exception:  # such as an open file, or a compiled object
        return uuid.uuid4().hex[:16]


def _describe(x: Any, seen: dict[int, Any]) -> Any:
    match x:
        case None | str() | int() | float():
            return x
        case bytes():
            return hashlib.sha256(x).hexdigest()
        case Tensor():
            flat = x.detach().cpu().contiguous().view(-1).view(torch.uint8)
            return str(x.dtype), x.shape, hashlib.sha256(flat.numpy().data).hexdigest()
        case set() | frozenset():
            return sorted(str(_describe(item, seen)) for item in x)
        case list() | tuple() | dict():
            return [_describe(item, seen) for item in (x.items() if isinstance(x, dict) else x)]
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
        case FunctionType():
            closure = [cell.cell_contents for cell in x.__closure__ or ()]
            if _INSTALLED.match(x.__code__.co_filename):
                return x.__module__, x.__qualname__, closure
            used = {name: x.__globals__[name] for name in _globals(x.__code__) if name in x.__globals__}
            return x.__code__, x.__defaults__, x.__kwdefaults__, closure, used
        case BuiltinFunctionType():
            return x.__qualname__, x.__self__
        case MethodType():
            return x.__func__, x.__self__
        case type():
            members = {name: getattr(one, "fget", getattr(one, "__func__", one)) for name, one in vars(x).items()}
            return x.__qualname__, x.__bases__, {name: one for name, one in members.items() if _counts(name, one)}
        case ModuleType():
            own = not _INSTALLED.match(getattr(x, "__file__", None) or "<frozen")
            return x.__name__, {name: value for name, value in vars(x).items() if own and not name.startswith("__")}
        case nn.Module():  # hooks are filed under running numbers, which mean nothing
            idle = {*_IDLE, *getattr(x, "unkeyed", ())}
            state = {
                k: v for k, v in sorted(vars(x).items()) if k not in idle and not (isinstance(v, dict | set) and not v)
            }
            return type(x), {
                k: list(v.values()) if "hook" in k and isinstance(v, dict) else v for k, v in state.items()
            }
    # What pickle would store of it.
    return [list(part) if isinstance(part, Iterator) else part for part in x.__reduce_ex__(4)]


def _globals(code: CodeType) -> list[str]:
    """The global names that this code, or a function inside it, reads."""
    inner = (name for const in code.co_consts if isinstance(const, CodeType) for name in _globals(const))
    return [*(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"), *inner]


def _counts(name: str, member: Any) -> bool:
    """Of a class's members, its constants and the methods that the user wrote."""
    if isinstance(member, FunctionType):
        return not _INSTALLED.match(member.__code__.co_filename) and "__annotate" not in name
    return not name.startswith("_") and isinstance(member, str | int | float | tuple | list | Tensor)
