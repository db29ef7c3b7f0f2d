"""The local halves of ops that are more than the op itself."""
