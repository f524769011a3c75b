"""A network around its checkpoint: `passes` over its rows, `lanczos`, and the `model` of both."""
