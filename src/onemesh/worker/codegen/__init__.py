"""Generates, compiles and keeps the C and CUDA kernels of stencils, solvers and particles."""
