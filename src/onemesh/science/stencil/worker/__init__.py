"""The local half of a stencil: generated kernels, and the loop that exchanges halos around them."""
