"""The errors that the library raises. Except from `Plan.check`, they come before anything is written."""


class InputError(ValueError):
    """An argument is wrong. The message names it, what was expected and what came."""


class CapacityError(InputError):
    """Something does not fit. The message names the size that would do."""


class UnsupportedError(RuntimeError):
    """No allowed kernel serves the call. The message lists each candidate's reasons."""
