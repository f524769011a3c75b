from .block_newton_jax import proximal_newton as proximal_newton
from .block_newton_jax import proximal_newton_params as proximal_newton_params
from .driver import fit as fit
from .kalman_jax import implicit_kalman as implicit_kalman
from .lazy_jax import lazy_asgd as lazy_asgd
from .model import LinearModel as LinearModel
