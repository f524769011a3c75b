"""From a transform's code to its error. Knows problems, and nothing of the study engine."""

from onepass_jax.forecasts.design.tuning import Tuned, tune
from onepass_jax.forecasts.differentiable import differentiable_forecast
from onepass_jax.forecasts.forecast import forecast
from onepass_jax.forecasts.network.result import NetworkForecast
from onepass_jax.forecasts.result import Forecast, Forecasts

__all__ = [
    "Forecast",
    "Forecasts",
    "NetworkForecast",
    "Tuned",
    "differentiable_forecast",
    "forecast",
    "tune",
]
