"""Staged training and transfer: the last part of "Large-Scale Machine Learning Revisited"."""
