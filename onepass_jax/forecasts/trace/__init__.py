"""Reads an optax transform from its traced code: what is random in it, and what only counts."""
