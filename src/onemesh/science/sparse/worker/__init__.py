"""The local halves of sparse matrices and their solvers."""
