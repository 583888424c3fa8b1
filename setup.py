"""Builds fp8lora._C with CMake and Ninja. With no nvcc, the package is pure Python."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
OLDEST_NVCC = (12, 8)


def nvcc_version(nvcc: str) -> tuple[int, ...]:
    release = re.search(r"release (\d+)\.(\d+)", subprocess.getoutput(f"{shlex.quote(nvcc)} -V"))
    return tuple(map(int, release.groups())) if release else ()


def find_nvcc() -> str | None:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    candidates = [str(home / "bin" / "nvcc"), "nvcc"]
    if "CUDA_HOME" not in os.environ:
        candidates.reverse()
    found = filter(None, map(shutil.which, candidates))
    return next((nvcc for nvcc in found if nvcc_version(nvcc) >= OLDEST_NVCC), None)


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).parent.resolve()
        configure = [
            *("cmake", "--fresh", "-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_CUDA_COMPILER={find_nvcc()}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


if find_nvcc():
    setup(ext_modules=[Extension("fp8lora._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
else:
    print("fp8lora: no nvcc 12.8 or later; installing the plain-PyTorch ops only", file=sys.stderr)
    setup()
