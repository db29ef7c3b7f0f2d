"""Builds the C library. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "onemesh.native._lib",
            sources=sorted(glob("src/onemesh/native/*.c")),
            depends=sorted(glob("src/onemesh/native/*.h")),
            extra_compile_args=["-O3", "-std=gnu11", "-fno-math-errno", "-ffp-contract=off", "-pthread"],
            libraries=["m"],
        )
    ]
)
