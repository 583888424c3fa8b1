"""Settings as dataclass fields. Here, and only here, each is held to its type and limits."""

import operator
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import Field, field, fields
from enum import Enum
from numbers import Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np

_COMPARISONS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: 'a mapping such as {"name": 1}',
}


class SettingError(TypeError, ValueError):
    """A setting is of the wrong type, or outside its limits."""


class Options:
    """The base of a dataclass whose fields are checked, and made plain values of their types."""

    def __post_init__(self) -> None:
        values, problems = check_fields(type(self), vars(self))
        if problems:
            raise SettingError("; ".join(problems))
        vars(self).update(values)  # A frozen dataclass allows it this way.


def option(default: Any, help: str, **limits: Any) -> Any:
    """A dataclass field that also describes its flag.

    `limits` are `choices`, or any of `at_least`, `above`, `at_most` and `below`. `switch` says
    what True, False or None stand for, and `bare` is the value of a flag that is given alone.
    """
    metadata = {"help": help, **limits}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def kinds_of(spec: Field[Any]) -> tuple[Any, ...]:
    """The members of the field's union, or its one type."""
    return get_args(spec.type) if isinstance(spec.type, UnionType) else (spec.type,)


def check_fields(section: Any, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The values in `given` that suit the dataclass's fields, and what is wrong with the rest."""
    values, problems = {}, []
    for spec in fields(section):
        try:
            if spec.name in given:
                values[spec.name] = checked(spec, given[spec.name])
        except SettingError as error:
            problems.append(str(error))
    return values, problems


def checked(spec: Field[Any], value: Any) -> Any:
    """`value` as the field's type. One item stands for a list of it, and None for an empty one."""
    kinds = kinds_of(spec)
    if isinstance(value, bool | None):
        value = spec.metadata.get("switch", {}).get(value, value)
    if value is None and NoneType in kinds:
        return None
    if value is None and (kinds[0] is bool or spec.default == 0):
        value = 0  # Off, as TRL reads it.
    if get_origin(kinds[0]) is not list:
        return _checked_item(spec, kinds, value)
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        value = [] if value is None else [value]
    return [_checked_item(spec, get_args(kinds[0]), item) for item in value]


def _checked_item(spec: Field[Any], kinds: tuple[Any, ...], given: Any) -> Any:
    def refusal(wanted: str) -> SettingError:
        return SettingError(f"{spec.name} must be {wanted}, not {given!r:.60}")

    kinds, limits = tuple(get_origin(kind) or kind for kind in kinds), spec.metadata
    value = next((v for kind in kinds if (v := _as_kind(kind, given)) is not None), None)
    if "choices" in limits and value not in limits["choices"]:
        raise refusal(f"one of {limits['choices']}")
    if value is None:
        raise refusal(_WANTED.get(kinds[0], f"a {kinds[0].__name__}"))
    for name, holds in _COMPARISONS.items():
        if name in limits and not holds(value, limits[name]):
            raise refusal(f"{name.replace('_', ' ')} {limits[name]}")
    return value


def _as_kind(kind: type, value: Any) -> Any:
    """None if that would change what it means: 2.0 is a whole number, and 2.4 and True are not."""
    if isinstance(value, Enum):
        value = value.value
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is bool:
        return bool(value) if isinstance(value, Real) and value in (0, 1) else None
    if kind in (int, float):
        number: Any = value
        if isinstance(value, bool) or not isinstance(value, Real):
            return None
        if kind is int:  # As torch holds one.
            return int(number) if abs(number) < 2**63 and number % 1 == 0 else None
        return float(number) if abs(number) <= sys.float_info.max else None
    if kind is dict:
        return dict(value) if isinstance(value, Mapping) else None
    return value if isinstance(value, kind) else None
