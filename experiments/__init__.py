"""Experiments and benchmarks. Run one with `python -m experiments.<name>`."""
