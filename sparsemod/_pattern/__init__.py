"""Where the entries of a sparse tensor are. Nothing outside this package owns structure."""

from sparsemod._pattern.core import Pattern

__all__ = ["Pattern"]
