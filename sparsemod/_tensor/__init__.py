"""The tensor class: its fields, its methods, the table of handlers and the tripwire."""

from sparsemod._tensor.sparse import Sparse

__all__ = ["Sparse"]
