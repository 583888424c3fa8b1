"""Report versions and the active path, check each kernel, and size up a run."""

import argparse
import platform
from importlib import metadata

import torch

import fp8lora
from fp8lora.commands import sizing
from fp8lora.commands.settings import add_settings, given_settings
from fp8lora.diagnostics import self_check
from fp8lora.guards.device import usable_device
from fp8lora.guards.terminal import printable
from fp8lora.ops import backend

_PACKAGES = ("torch", "transformers", "peft", "vllm", "trl", "torchao")
# One step of bf16. Rounding gives a third of it; a wrong kernel gives an error near 1.
TOLERANCE = 2**-7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the device to check (default: the current GPU, or cpu)")
    add_settings(parser, sizing.SECTIONS)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _show(name: str, text: object) -> None:
    print(f"{name:<34}{text}", flush=True)


def run(args: argparse.Namespace) -> int:
    device, settings = usable_device(args.device), given_settings(args, sizing.SECTIONS)
    try:
        report = sizing.report(settings, device) if settings else []
    except RuntimeError:  # A Hopper GPU may lack the extension, which the versions help to mend.
        _check(device)
        raise
    status = _check(device)
    print(*map(printable, report), sep="\n", end="\n" if report else "")
    return status


def _check(device: torch.device) -> int:
    _show("fp8lora", fp8lora.__version__)
    _show("python", platform.python_version())
    for package in _PACKAGES:
        _show(package, _version(package))
    _show("device", torch.cuda.get_device_name(device) if device.type == "cuda" else device)
    try:
        built = backend.extension()
        cuda, cutlass = (".".join(map(str, v)) for v in (built.cuda_version, built.cutlass_version))
        _show("extension", f"built with CUDA {cuda} and CUTLASS {cutlass}")
    except RuntimeError as error:
        _show("extension", error)
    try:
        has_kernels = backend.has_kernels(device)
    except RuntimeError:
        _show("active path", "none: a Hopper GPU needs the extension")
        return 1
    if has_kernels or backend.is_portable(device):
        _show("active path", "SM90 kernels" if has_kernels else "portable")
    else:
        _show("active path", "plain-PyTorch reference")
        print("No kernel runs on this device, so what follows checks the reference path alone.")

    failures = 0
    for name, distance in self_check.errors(device):
        passed = distance <= TOLERANCE
        failures += not passed
        _show(name, f"{'ok' if passed else 'FAILED'}, relative error {distance:.1e}")
    return 1 if failures else 0
