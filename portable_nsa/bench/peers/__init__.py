"""Other projects' kernels on a workload, bare: padding, planning, quantisation and gathering are done beforehand."""

from .libraries import MODULES, first_line, load
from .stack import Peers

__all__ = ["MODULES", "Peers", "first_line", "load"]
