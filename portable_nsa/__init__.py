"""DeepSeek Sparse Attention and speculative verify behind one interface."""

from .attention import SparseAttention, topk
from .batch import Batch, table_width
from .cache import Cache
from .config import Config, Layer
from .errors import CapacityError, InputError, UnsupportedError
from .plan import Plan
from .runtime import copies as _copies  # noqa: F401  # gives Cache its `copy_from`
from .speculation import Accepted, accept

__version__ = "0.1.0"

__all__ = [
    "Accepted",
    "Batch",
    "Cache",
    "CapacityError",
    "Config",
    "InputError",
    "Layer",
    "Plan",
    "SparseAttention",
    "UnsupportedError",
    "accept",
    "table_width",
    "topk",
]
