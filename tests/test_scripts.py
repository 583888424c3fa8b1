"""What `scripts/` ask of pip. They run in a copy, whose programs only note their arguments."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path):
    """Runs a script, and returns the commands that it ran."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "setup.py", "CMakeLists.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("csrc", "third_party", ".venv/bin"):
        (tmp_path / name).mkdir(parents=True)
    programs, log = tmp_path / ".venv/bin", tmp_path / "log"
    (programs / "activate").touch()
    (programs / "python").symlink_to(sys.executable)
    for name in ("pip", "pytest", "fp8lora", "nvidia-smi"):
        (programs / name).write_text(f'#!/bin/sh\necho {name} "$@" >>"{log}"\n')
        (programs / name).chmod(0o755)

    def run(script):
        log.write_text("")
        path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        subprocess.run([tmp_path / "scripts" / script], env=os.environ | {"PATH": path}, check=True)
        return log.read_text()

    return run


def test_the_kernels_are_built_once_until_their_source_changes(run, tmp_path):
    assert run("test").count("--editable") == 1
    demo = run("demo")
    assert "fp8lora[vllm]" in demo and "fp8lora grpo" in demo and "--editable" not in demo
    assert "pip" not in run("test") + run("demo")
    (tmp_path / "csrc/new.cu").touch()
    assert run("demo").count("--editable") == 1
