"""Sparse tensors in files: pickles, and the formats of state dicts."""

from sparsemod.serialization._pickling import rebuild

__all__ = ["rebuild"]
