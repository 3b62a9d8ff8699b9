"""Every private name of torch, tensordict and TorchRL that tdrl relies on.

Each has a test in `tests/internals`, whose failure says what an upgrade broke. Elsewhere, the only
such names are the methods that a subclass overrides, such as an env's `_step`.
"""
