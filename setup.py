"""Builds the C library. Everything else is in pyproject.toml."""

import shutil
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

if sys.platform != "linux":
    sys.exit(f"onemesh needs Linux, but this is {sys.platform}. Use a Linux machine, a container or WSL 2.")


class BuildLibrary(build_ext):
    def build_extensions(self):
        if not shutil.which(compiler := self.compiler.compiler_so[0]):
            raise PlatformError(
                f"onemesh needs a C compiler, but {compiler!r} was not found: install gcc or clang, or name one in CC."
            )
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildLibrary},
    ext_modules=[
        Extension(
            "onemesh.native._lib",
            sources=sorted(glob("src/onemesh/native/*.c")),
            depends=sorted(glob("src/onemesh/native/*.h")),
            extra_compile_args=["-O3", "-std=gnu11", "-fno-math-errno", "-ffp-contract=off", "-pthread"],
            libraries=["m"],
        )
    ],
)
