"""The experiments of Léon Bottou's two talks. docs/gallery.md shows their results.

Each script uses only the public API. In the figures, bars are 95% intervals. Seconds are CPU time,
with BLAS on one thread.
"""
