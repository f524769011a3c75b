"""Figures from plain arrays. No other folder imports matplotlib."""
