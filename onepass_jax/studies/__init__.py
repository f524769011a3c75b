"""Many runs at once: methods with their predictions, the engine, verdicts and results."""

from onepass_jax.methods.method import Method
from onepass_jax.methods.sweeps import sweep
from onepass_jax.studies.decomposition.errors import Decomposition, decompose_error
from onepass_jax.studies.results.comparison import Comparison
from onepass_jax.studies.results.metric import Metric
from onepass_jax.studies.results.records import MethodResult
from onepass_jax.studies.results.result import StudyResult
from onepass_jax.studies.study import study

__all__ = [
    "Comparison",
    "Decomposition",
    "Method",
    "MethodResult",
    "Metric",
    "StudyResult",
    "decompose_error",
    "study",
    "sweep",
]
