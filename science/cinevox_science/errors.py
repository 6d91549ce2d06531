class InputError(ValueError):
    """The input cannot be used. The message names the cause, in words fit for the user."""


class DeviceError(RuntimeError):
    """The process is meant to use a GPU, and cannot. The message names the cause."""
