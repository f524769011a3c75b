from .driver import fit as fit
from .lazy_jax import lazy_asgd as lazy_asgd
from .model import LinearModel as LinearModel
