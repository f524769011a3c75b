"""Plug-in intervals. `sandwich` gathers sums in the pass, and `covariance` uses them.

`parameters` says what gets an interval, and `aliasing` which columns are left out. `bread` solves
with H, `correction` moves the sums to the final estimate, `clusters` sums G by group, and `freedom`
counts the rows and weights for the small-sample factors.
"""
