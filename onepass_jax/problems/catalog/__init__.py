"""The built-in problems, a function each."""
