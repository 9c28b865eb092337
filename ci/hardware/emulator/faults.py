"""The ways in which a launch fails."""


class UnknownInstruction(Exception):
    """The emulator lacks an instruction, or a form of one. It says nothing about the kernel."""


class MemoryFault(Exception):
    """An access outside a tensor, outside the LDS that the kernel declared, or outside its scratch."""


class Hang(Exception):
    """A wave went on past the limit of steps."""
