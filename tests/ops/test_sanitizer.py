import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Between them these launch every kernel, on ragged shapes.
SELECTION = (
    "test_every_tile or (bit_for_bit and dtype0) or (test_special_tokens and fp8-fp8)"
    " or (test_fused and (grouped or folded or test_logprobs))"
    " or (test_attention and ragged) or (test_dropout and ragged)"
    " or (test_low_rank and ragged) or to_cache"
)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool):
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    options = ["--kernel-name=kns=fp8lora", "--report-api-errors=no"]
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", SELECTION]
    # With the caching allocator, an access past a tensor's end would land in a live allocation.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*sanitizer, *options, *tests, Path(__file__).parent]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert re.search(r"SUMMARY: 0 (errors|hazards)", result.stdout)
