import subprocess
import sys

import torch

from fp8lora.commands.cli import main
from fp8lora.diagnostics import self_check


def test_doctor_checks_every_op(device, capsys):
    assert main(["doctor", "--device", device]) == 0
    report = capsys.readouterr().out
    assert ("SM90 kernels" if device == "cuda" else "plain-PyTorch reference") in report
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


def test_the_references_do_not_say_that_the_cpu_is_in_use():
    code = "from fp8lora.diagnostics import self_check; list(self_check._cases())"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Hopper" not in ran.stderr
