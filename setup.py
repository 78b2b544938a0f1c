"""Builds the native CPU kernel: a plain C library that ctypes loads, and that the package can do without."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# The loops vectorise only without errno, traps and Python's -fwrapv.
# Without contraction, all instruction sets give the same bits.
FLAGS = ["-std=c11", "-O3", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv", "-ffp-contract=off"]
MSVC_FLAGS = ["/std:c11", "/O2", "/fp:precise"]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.so"  # The same name for every Python and platform.

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # It has no PyInit function.

    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args = MSVC_FLAGS if self.compiler.compiler_type == "msvc" else FLAGS
        super().build_extension(ext)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


library = Extension(
    "updaters._kernels.csrc.libnative",
    sources=["updaters/_kernels/csrc/native.c", "updaters/_kernels/csrc/survey.c"],
    depends=["updaters/_kernels/csrc/export.h", "updaters/_kernels/csrc/formats.h", "setup.py"],
    libraries=[] if sys.platform == "win32" else ["m"],
    optional=True,
)
setup(ext_modules=[library], cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython})
