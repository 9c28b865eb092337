"""DeepSeek Sparse Attention and speculative verify behind one interface."""

from .attention import SparseAttention, topk
from .batch import Batch, table_width
from .cache import Cache
from .config import Config, Layer
from .errors import CapacityError, InputError, UnsupportedError
from .plan import Plan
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
