"""Generates the C and CUDA kernels of stencils, solvers and particles."""
