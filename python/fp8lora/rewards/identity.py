"""A digest of a reward function, by which a resumed run notices that it has changed."""

import hashlib
import inspect
import json
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from fp8lora.data.fingerprint import stable_form

# In place of a digest: each release rewords its own rewards, which the user did not change.
_BUILT_IN = "built-in"


def digest(function: Any) -> str:
    """Of its own code and the plain values bound to it, but not of what it calls or where it is.

    Checkpoints hold this, so it must stay the same from release to release.
    """
    if str(getattr(function, "__module__", "")).startswith("fp8lora."):
        return _BUILT_IN
    return hashlib.sha256(json.dumps(_parts(function)).encode()).hexdigest()[:8]


def are_unchanged(stored: list[str], present: list[str]) -> bool:
    """Each is a name and a digest. An early checkpoint has a digest for a built-in reward too."""
    return len(stored) == len(present) and all(
        now in (was, f"{was.rpartition(' ')[0]} {_BUILT_IN}")
        for was, now in zip(stored, present, strict=True)
    )


def _parts(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [_parts(function.func), _plain(function.args), stable_form(function.keywords)]
    if inspect.ismethod(function):
        attributes = getattr(function.__self__, "__dict__", {})
        return [_parts(function.__func__), _plain(attributes.values())]
    function = inspect.unwrap(function)
    if inspect.isfunction(function):
        captured = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # A variable that is not yet set, such as `trainer`.
                captured.append(cell.cell_contents)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [_constant(function.__code__), _plain([*captured, *defaults])]
    return _parts(function.__call__) if inspect.ismethod(function.__call__) else []


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [_constant(c) for c in value.co_consts]]
    return stable_form(value)


def _plain(values: Any) -> list[Any]:
    """Anything else is likely a cache or a client, and differs from run to run."""
    return [value for value in values if isinstance(value, str | int | float)]
