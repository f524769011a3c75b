"""Choosing hyperparameters by their forecasts."""
