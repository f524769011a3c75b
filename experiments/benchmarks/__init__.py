"""Benchmarks: each script times the library and its peers side by side, in one run."""
