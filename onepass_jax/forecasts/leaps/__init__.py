"""Takes the moments through a billion steps in a few hundred leaps.

A step changes the moments y by Δ(y, t). Within a leap, the Jacobian of the step is frozen, and
what it leaves unexplained of Δ is a cubic in t, through the leap's end and three earlier points.
That linear recursion is summed exactly, by pairing its steps. This is the implicit exponential
Adams method, for a recursion in place of a differential equation: a gain can forget in ten steps
what it takes a leap of a million to change, and the leap is still right. Where the cubic does not
fit, the leaps shrink, down to single steps, which are exact.

`on_host` chooses and takes the leaps in NumPy, which compiles nothing. `in_jax` does so inside one
pure function, for hyperparameters that are traced. `summation` has what they share.
`planned` replays fixed, coarser leaps, whose gradient is cheap enough to search with.
"""
