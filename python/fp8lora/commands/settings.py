"""Makes every field of a dataclass a flag and a key of a YAML file, parsed the same way."""

import argparse
import copy
import difflib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields, make_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin

import yaml

from fp8lora.data.files.reader import read_text
from fp8lora.guards.options import SettingError, checked, kinds_of

MAX_CONFIG_BYTES = 1 << 18
MAX_CONFIG_NESTING = 16

Settings = TypeVar("Settings")

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_NONE = ("none", "null", "~", "")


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
    settings = _read_config(Path(args.config).expanduser(), specs) if args.config else {}
    for name, spec in specs.items():
        if hasattr(args, name):
            settings[name] = checked(spec, _parse(spec, getattr(args, name)))
    return settings


def build(section: type[Settings], settings: Mapping[str, Any]) -> Settings:
    names = {spec.name for spec in fields(section)}  # type: ignore[arg-type]
    return section(**{name: value for name, value in settings.items() if name in names})


def only(section: type, *names: str) -> type:
    """A section with just these of another's settings."""
    specs = {spec.name: spec for spec in fields(section)}
    chosen = [(name, specs[name].type, copy.copy(specs[name])) for name in names]
    return make_dataclass(section.__name__, chosen, kw_only=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_flag(group: Any, spec: Field[Any]) -> None:
    kind, choices = kinds_of(spec)[0], spec.metadata.get("choices")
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
        group.add_argument(flag(f"no_{spec.name}"), action="store_const", const="false", **hidden)
    elif "bare" in spec.metadata:
        shape |= {"nargs": "?", "const": spec.metadata["bare"]}
    elif get_origin(kind) is list:
        shape |= {"nargs": "+", "action": "extend"}
    group.add_argument(flag(spec.name), help=help.replace("%", "%%"), **shape, **options)
    if "_" in spec.name:  # As TRL's scripts spell it.
        group.add_argument(f"--{spec.name}", **shape, **hidden)


def _parse(spec: Field[Any], value: Any) -> Any:
    """What a flag's text, or its list of them, spells. Text that spells nothing stays as it is."""
    kind, *others = kinds_of(spec)
    texts = value if isinstance(value, list) else [value]
    switch = spec.metadata.get("switch", ())
    if (NoneType in others or None in switch) and len(texts) == 1 and _word(texts[0]) in _NONE:
        return None
    if get_origin(kind) is list:
        return [_parse_as(get_args(kind)[0], text, spec) for text in texts if text != ""]
    return _parse_as(bool if True in switch else kind, value, spec)


def _parse_as(kind: Any, text: Any, spec: Field[Any]) -> Any:
    if (word := _word(text)) is None:
        return text
    with suppress(KeyError, ValueError, RecursionError):
        if kind is bool:
            return _BOOLEANS[word]
        if kind in (int, float):
            return int(word) if word.isdecimal() else float(word)
        if get_origin(kind) is dict:
            return json.loads(text)
    return word if "choices" in spec.metadata else text


def _word(text: Any) -> str | None:
    return text.strip().lower() if isinstance(text, str) else None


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
            line = f"{path}, line {key.start_mark.line + 1}"
            if name not in specs:
                close = "".join(f". Try {c}" for c in difflib.get_close_matches(name, specs, n=1))
                raise SettingError(f"{name} is not a setting{close}")
            if name in settings:
                raise SettingError(f"{name} is set twice")
            settings[name] = checked(specs[name], _parse(specs[name], _node_value(node)))
    except SettingError as error:
        raise ValueError(f"{line}: {error}") from None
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
