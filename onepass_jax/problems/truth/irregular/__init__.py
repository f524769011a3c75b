"""w* and H where automatic differentiation does not give them: corners, and steps with no loss.

H is by definition the Jacobian of the *mean* gradient. JAX gives the mean of each example's
Jacobian, which misses a jump in the gradient and whatever `stop_gradient` hides. `theory.flaws`
finds out whether that is so, `differences` then measures H, and `roots` finds w* from gradients
alone.
"""
