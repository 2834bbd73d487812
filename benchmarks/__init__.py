"""Wrapped beside bare. Run from the root of the checkout: `python -m benchmarks --help`."""
