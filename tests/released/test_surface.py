"""Whatever a program could name in a release still means the same."""

import json
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface-0.1.0.json").read_text())
NEW_DEFAULTS = {
    # Unless it is set, a format reward at 1 no longer makes a wrong answer pass.
    "pass_reward KEYWORD_ONLY 1.0": "pass_reward KEYWORD_ONLY None",
}


@pytest.fixture(scope="module")
def surface():
    return runpy.run_path(str(HERE / "surface.py"))


def test_every_released_call_is_still_valid(surface):
    current = surface["signatures"]()
    for name, released in RELEASED["signatures"].items():
        released = [NEW_DEFAULTS.get(parameter, parameter) for parameter in released]
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert current[name][: len(positional)] == positional, name
        assert set(released) <= set(current[name]), name
        added = set(current[name]) - set(released)
        assert not [p for p in added if p.endswith("required") and "VAR_" not in p], name


@pytest.mark.parametrize("part", ["schemas", "state_dict_keys"])
def test_schemas_and_keys_are_unchanged(surface, part):
    current = surface[part]()
    assert {name: current[name] for name in RELEASED[part]} == RELEASED[part]


def test_every_flag_is_still_taken(surface):
    current = surface["flags"]()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(current[command]), command
