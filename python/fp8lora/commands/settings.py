"""Makes every field of a dataclass a flag and a key of a YAML file, parsed the same way."""

import argparse
import copy
import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, make_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

import yaml

from fp8lora.data.files.reader import read_text

MAX_CONFIG_BYTES = 1 << 18
MAX_CONFIG_NESTING = 16

Settings = TypeVar("Settings")

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "one value"}


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them. PyYAML would make 1e9 a string, and 010 eight."""

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        is_decimal = re.fullmatch(r"[-+]?\d+", node.value)
        return int(node.value) if is_decimal else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def add_settings(parser: argparse.ArgumentParser, sections: Mapping[str, type]) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="YAML with any of the settings below; flags override it"
    )
    for title, section in sections.items():
        group = parser.add_argument_group(title)
        for spec in fields(section):
            _add_flag(group, spec)


def given_settings(args: argparse.Namespace, sections: Mapping[str, type]) -> dict[str, Any]:
    """What the user set, by field name."""
    specs = {spec.name: spec for section in sections.values() for spec in fields(section)}
    settings = _read_config(Path(args.config), specs) if args.config else {}
    for name, spec in specs.items():
        if hasattr(args, name):
            settings[name] = _convert(spec, getattr(args, name), _flag(name))
    return settings


def build(section: type[Settings], settings: Mapping[str, Any]) -> Settings:
    names = {spec.name for spec in fields(section)}  # type: ignore[arg-type]
    return section(**{name: value for name, value in settings.items() if name in names})


def only(section: type, *names: str) -> type:
    """A section with just these of another's settings."""
    specs = {spec.name: spec for spec in fields(section)}
    chosen = [(name, specs[name].type, copy.copy(specs[name])) for name in names]
    return make_dataclass(section.__name__, chosen, kw_only=True)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_flag(group: Any, spec: Field[Any]) -> None:
    kind, choices = _kind(spec.type), spec.metadata.get("choices")
    default = spec.default_factory() if spec.default_factory is not MISSING else spec.default
    shown = " ".join(default) if isinstance(default, list) else default
    help = spec.metadata["help"] + ("" if shown in (None, "") else f" (default: {shown})")
    options: dict[str, Any] = {"dest": spec.name, "default": argparse.SUPPRESS}
    hidden = options | {"help": argparse.SUPPRESS}
    shape: dict[str, Any] = {
        "metavar": "|".join(map(str, choices)).lower() if choices else kind.__name__.upper()
    }
    if kind is bool:
        shape |= {"nargs": "?", "const": "true"}
        group.add_argument(_flag(f"no_{spec.name}"), action="store_const", const="false", **hidden)
    elif "bare" in spec.metadata:
        shape |= {"nargs": "?", "const": spec.metadata["bare"]}
    elif get_origin(kind) is list:
        shape |= {"nargs": "+", "action": "extend"}
    group.add_argument(_flag(spec.name), help=help.replace("%", "%%"), **shape, **options)
    if "_" in spec.name:  # As TRL's scripts spell it.
        group.add_argument(f"--{spec.name}", **shape, **hidden)


def _kind(annotation: Any) -> Any:
    """`X`, from `X` or `X | None`."""
    return get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation


def _convert(spec: Field[Any], value: Any, where: str) -> Any:
    kind = _kind(spec.type)
    is_none = isinstance(value, str) and value.strip().lower() in ("none", "null", "~", "")
    if (is_none or value == ["none"]) and NoneType in get_args(spec.type):
        return None
    if get_origin(kind) is dict:
        return _mapping(value, where)
    if get_origin(kind) is list:
        items = value if isinstance(value, list) else [value]
        return [_scalar(spec, get_args(kind)[0], item, where) for item in items if item != ""]
    return _scalar(spec, kind, value, where)


def _scalar(spec: Field[Any], kind: type, text: Any, where: str) -> Any:
    if isinstance(text, str):
        word = text.strip().lower()
        if "choices" in spec.metadata:
            return spec.metadata.get("switch", {}).get(_BOOLEANS.get(word), word)
        try:
            if kind is int and "e" in word and float(word).is_integer():
                return int(float(word))
            return _BOOLEANS[word] if kind is bool else kind(text)
        except (KeyError, ValueError):
            pass
    raise ValueError(f"{where} must be {_EXPECTED[kind]}, not {text!r:.60}")


def _mapping(value: Any, where: str) -> dict[str, Any]:
    try:
        mapping = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        mapping = None
    if not isinstance(mapping, dict):
        raise ValueError(f'{where} must be a mapping such as {{"name": 1}}, not {value!r:.60}')
    return mapping


def _read_config(path: Path, specs: Mapping[str, Field[Any]]) -> dict[str, Any]:
    text = read_text(path, max_bytes=MAX_CONFIG_BYTES)
    text = text.replace(":\N{NO-BREAK SPACE}", ": ")  # As pasted from a web page.
    settings: dict[str, Any] = {}
    try:
        _check_shape(text, path)
        root = yaml.compose(text, _Loader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{path} must hold lines of the form `name: value`")
        for key, node in root.value:
            name = str(key.value).strip().lower().replace("-", "_")
            where = f"{path}, line {key.start_mark.line + 1}: {name}"
            if name not in specs:
                close = difflib.get_close_matches(name, specs, n=1)
                raise ValueError(f"{where} is not a setting" + "".join(f". Try {c}" for c in close))
            if name in settings:
                raise ValueError(f"{where} is set twice")
            settings[name] = _convert(specs[name], _node_value(node), where)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    return settings


def _node_value(node: yaml.Node) -> Any:
    """Scalars stay text for the field to parse, as its flag would be."""
    if isinstance(node, yaml.SequenceNode):
        return [_node_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _Loader("").construct_document(node)
    return node.value


def _check_shape(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_CONFIG_NESTING:
            raise ValueError(f"{path} is nested more than {MAX_CONFIG_NESTING} levels deep")
        if isinstance(event, yaml.AliasEvent):  # A few of them can expand to any size.
            raise ValueError(f"{path} uses the alias *{event.anchor}: write its value out")
