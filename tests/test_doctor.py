import subprocess
import sys

import pytest
import torch

from fp8lora.commands.cli import main
from fp8lora.diagnostics import self_check
from fp8lora.ops import backend


def test_doctor_checks_every_op(device, capsys):
    assert main(["doctor", "--device", device]) == 0
    report = capsys.readouterr().out
    assert ("SM90 kernels" if device == "cuda" else "plain-PyTorch reference") in report
    assert "delta rule" in report
    checked = {getattr(op, "_qualified_op_name", None) for _, op, _, _ in self_check._cases()}
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name[:9] == "fp8lora::"}
    assert checked - {None} == {name for name in registered if "::_" not in name}


def test_doctor_fails_on_a_nan(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "errors", lambda device: [("gemm", float("nan"))])
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_importing_the_package_is_light():
    code = "import sys, fp8lora; assert not {'vllm', 'trl', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_the_references_do_not_warn_of_a_slow_path(caplog):
    backend.has_kernels.cache_clear()
    backend.say_once.cache_clear()
    assert main(["doctor"]) == 0 and "not a Hopper" not in caplog.text
