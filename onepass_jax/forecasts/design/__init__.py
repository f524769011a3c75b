"""Searches over forecasts: for settings, a schedule, the edge of stability and scaling laws.

Each turns its `ranges` into a unit cube, and has `search` minimise an `objective` over it.
"""
