"""The experiments of Léon Bottou's two talks. docs/experiments.md shows their results."""
