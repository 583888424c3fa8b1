"""The rewards, tools, environments and agent that a command is given, from the user's files."""

import importlib
import importlib.util
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from fp8lora.data import demo
from fp8lora.grpo import accuracy
from fp8lora.guards.options import Options, option
from fp8lora.user_code.runner import Runner


@dataclass(kw_only=True)
class RewardOptions(Options):
    reward_funcs: list[str] = option(
        ["accuracy"], "accuracy (against the answer column), FILE.py:FUNCTION or MODULE:FUNCTION"
    )
    reward_models: list[str] = option(
        [], "sequence classifiers, as folders or Hub names; alone, they replace accuracy"
    )

    def load(self, given: Collection[str], tables: Mapping[str | None, Any]) -> list[Any]:
        """`given` names what the user set. `tables` has the rows by file; the demo's is None."""
        is_replaced = self.reward_models or "environment_factory" in given or "agent" in given
        names = [] if is_replaced and "reward_funcs" not in given else self.reward_funcs
        built_in = accuracy if any(tables) else demo.accuracy
        rewards = [built_in if name == "accuracy" else _load(name, "a reward") for name in names]
        for path, rows in tables.items():
            if accuracy in rewards and rows and not any("answer" in row for row in rows):
                raise ValueError(
                    f"the accuracy reward needs an 'answer' column, and {path} has "
                    f"{list(rows[0])}. Use --rename-columns NAME=answer, or your own "
                    "--reward-funcs FILE.py:FUNCTION"
                )
        return [*rewards, *self.reward_models]


@dataclass(kw_only=True)
class ToolOptions(Options):
    tools: list[str] = option([], "what the model may call: FILE.py:FUNCTION or MODULE:FUNCTION")
    environment_factory: str | None = option(
        None, "FILE.py:NAME of a class, a function or a dict of them; alone, it replaces accuracy"
    )
    agent: str | None = option(
        None, "FILE.py:FUNCTION that calls the model at an address; alone, it replaces accuracy"
    )

    def load(self) -> dict[str, Any]:
        """As the trainer's keywords."""
        name = self.environment_factory
        return {
            "tools": [_load(tool, "a tool") for tool in self.tools],
            "environment_factory": _load(name, "an environment", or_dict=True) if name else None,
            "agent": _load(self.agent, "an agent") if self.agent else None,
        }


def _load(name: str, kind: str, *, or_dict: bool = False) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source:
        forms = f"{'accuracy, ' if kind == 'a reward' else ''}FILE.py:FUNCTION or MODULE:FUNCTION"
        raise ValueError(f"{kind} is {forms}, not {name!r}")
    load = partial(importlib.import_module, source)
    if source.endswith(".py"):
        load = partial(_import_file, Path(source).expanduser().resolve())
    module = Runner().start(f"importing {source}", load).wait()
    found = getattr(module, attribute, None)
    if not (callable(found) or (or_dict and isinstance(found, Mapping))):
        raise ValueError(f"{source} has no function named {attribute!r}")
    return found


@cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"fp8lora_user_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise FileNotFoundError(f"there is no file {path}")
    sys.path.append(str(path.parent))  # It may import its neighbours, as a script would.
    # Under its own name, it is the module that its neighbours and any spawned process import.
    is_name = path.stem.isidentifier() and path.stem != "__main__"
    if is_name and getattr(importlib.util.find_spec(path.stem), "origin", None) == str(path):
        return importlib.import_module(path.stem)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
