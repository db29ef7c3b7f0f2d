"""Models that are built on the meta device: `history` records how each tensor got its values, and `replay` does the
same on the workers. A tensor whose values are not known is left unset: see `tensors/unset.py`.
"""

from onemesh.torch_compat.after_import import after_import


def start_recording() -> None:
    """Now, or when torch is imported. It cannot wait for a mesh, since a model may be built first."""
    after_import("torch", _start)


def _start(_: object) -> None:
    from onemesh.parallel.meta_init import history, hugging_face
    from onemesh.torch_compat import meta_device

    meta_device.report_to(history)
    after_import("transformers.modeling_utils", hugging_face.initialise_on_meta)
