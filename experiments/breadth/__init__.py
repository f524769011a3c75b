"""Breadth against accuracy: the third part of "Large-Scale Machine Learning Revisited"."""
