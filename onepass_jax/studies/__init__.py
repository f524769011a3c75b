"""Many runs at once: methods with their predictions, the engine, verdicts and results."""

from onepass_jax.studies.decomposition import Decomposition, decompose_error
from onepass_jax.studies.method import Method, sweep
from onepass_jax.studies.records import MethodResult
from onepass_jax.studies.result import StudyResult
from onepass_jax.studies.study import study

__all__ = [
    "Decomposition",
    "Method",
    "MethodResult",
    "StudyResult",
    "decompose_error",
    "study",
    "sweep",
]
