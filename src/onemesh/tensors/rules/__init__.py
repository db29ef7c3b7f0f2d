"""Rules: how each op runs on pieces. Importing a module here registers its ops."""

from onemesh.tensors.rules import (  # noqa: F401
    attention,
    convolution,
    creation,
    foreach,
    indexing,
    joining,
    losses,
    normalization,
    padding,
    pointwise,
    products,
    random,
    reductions,
    resizing,
    views,
)
