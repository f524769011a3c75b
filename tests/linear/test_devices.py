import jax
import numpy as np
import pytest

import onepass_jax as op
from onepass_jax.linear.kalman import jax_form as kalman
from onepass_jax.linear.newton import jax_form as newton
from onepass_jax.linear.sgd import jax_form as sgd


class ReachedError(Exception):
    """The fit got as far as its compiled loop."""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tpu", "gpu"])
@pytest.mark.parametrize(
    ("rule", "method", "features", "dtype"),
    [
        (newton, "auto", 3, np.float32),
        (kalman, "auto", 5000, np.float32),
        (sgd, "asgd", 3, np.float64),
        (sgd, "asgd", 3, np.float32),
    ],
    ids=["newton", "kalman", "sgd in float64", "sgd in float32"],
)
def test_float64_never_goes_to_a_tpu(rule, method, features, dtype, backend, monkeypatch):
    def scan(*_):
        raise ReachedError(jax.enable_x64.value, jax.default_device.value)

    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(rule, "_screen" if rule is newton else "_scan", scan)
    X = np.random.default_rng(0).normal(size=(20, features)).astype(dtype)
    with pytest.raises(ReachedError) as reached:
        op.fit(X, X[:, 0] > 0, method=method, engine="jax")
    in_float64, device = reached.value.args
    assert in_float64 == (rule is not sgd or dtype is np.float64)
    assert device == (jax.devices("cpu")[0] if in_float64 and backend == "tpu" else None)
