"""A network's forecast, from its checkpoint.

`optimiser` reads the step as a linear one, times a preconditioner that `holding` fixes. `system`
makes one linear system of all the leaves, and `recursion` follows it along the modes of H, on
a `path`. `checks` holds that against the true network. `forecast` and `differentiable` join these.
"""
