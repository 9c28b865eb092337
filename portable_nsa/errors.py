"""The errors that the library raises. The call that raises one has written nothing."""


class InputError(ValueError):
    """An argument is wrong. The message names it, what was expected and what came."""

    row: int | None = None  # of a fault that the device found: the request's row of the table, if it has one


class CapacityError(InputError):
    """Something does not fit. The message names the size that would do."""


class UnsupportedError(RuntimeError):
    """No allowed kernel serves the call. The message lists each candidate's reasons."""
