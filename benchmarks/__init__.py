"""Benchmarks of sparsemod against its peers. Run `python -m benchmarks --help`."""
