"""Builds the optional CPU kernels. Everything else about the package is in pyproject.toml.

They are plain C++ libraries, free of Python's and PyTorch's headers, one per instruction set. If
one fails to build, the install goes on without it.
"""

import copy
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("sparsemod/_native/csrc")
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-schedule-insns",  # For Arm, GCC would move loads up until the sums spill.
    "-Wno-ignored-optimization-argument",  # Clang has no such pass to turn off.
    "-fvisibility=hidden",
    "-Wno-psabi",  # No vector crosses the boundary of the library.
]

MACHINE = platform.machine().lower()

# Every 64-bit Arm processor has NEON, so that takes no flag, and nothing to fall back on.
BUILDS = {"neon" if MACHINE in ("aarch64", "arm64") else "generic": []}
if MACHINE in ("x86_64", "amd64"):
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    BUILDS["avx512"] += ["-w"]  # GCC 12 warns hundreds of times about its own AVX-512 header.


class BuildEachApart(build_ext):
    """The builds run side by side on the same sources, so each has its own folder for objects."""

    def initialize_options(self):
        super().initialize_options()
        self.parallel = len(BUILDS)

    def get_ext_filename(self, name):
        return str(Path(*name.split("."))) + ".so"  # Without the tag of one interpreter.

    def build_extension(self, extension):
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


class ForAnyPython(bdist_wheel):
    """ctypes loads the libraries, so the wheel is tied to a platform and to no interpreter."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


extensions = [
    Extension(
        f"sparsemod._native._{name}",
        sources=sorted(path.as_posix() for path in SOURCES.glob("*.cpp")),
        depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
        extra_compile_args=[*FLAGS, *flags],
        language="c++",
        optional=True,
    )
    for name, flags in BUILDS.items()
]

if __name__ == "__main__":  # The tests' cross build reads FLAGS.
    setup(
        # The sources use GCC's and Clang's vector types, and POSIX.
        ext_modules=[] if sys.platform == "win32" else extensions,
        cmdclass={"bdist_wheel": ForAnyPython, "build_ext": BuildEachApart},
    )
