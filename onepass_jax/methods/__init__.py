"""What a study runs and a forecast follows: methods, sweeps of them, and the standard ones."""
