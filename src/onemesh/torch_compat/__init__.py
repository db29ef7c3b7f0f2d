"""Every use of torch's private API and every patch, so that a new torch has one place to break. See `internals.py`.

torch is patched by `autocast.tie`, `meta_device.report_to` and `higher_order`, by `catch_whole` and
`convert_given_gradients` in `internals`, and by `never_trace` and `dynamo` in `capture`; safetensors by `addresses`;
Python by `after_import` and `interrupts`. `tests/torch_compat` names what has changed.
"""
