import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool):
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    options = ["--kernel-name=kns=fp8lora", "--report-api-errors=no"]
    # With the caching allocator, an access past a tensor's end would land in a live allocation.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*sanitizer, *options, sys.executable, Path(__file__).with_name("every_kernel.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert re.search(r"SUMMARY: 0 (errors|hazards)", result.stdout)
