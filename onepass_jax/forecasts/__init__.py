"""From a transform's code to its error. Knows problems, and nothing of the study engine."""

from onepass_jax.forecasts.design.batch_sizes import CriticalBatchSize, critical_batch_size
from onepass_jax.forecasts.design.edge import largest_stable
from onepass_jax.forecasts.design.scaling import ScalingLaw, scaling_law
from onepass_jax.forecasts.design.schedules import TunedSchedule, tune_schedule
from onepass_jax.forecasts.design.tuning import Tuned, tune
from onepass_jax.forecasts.differentiable import differentiable_forecast
from onepass_jax.forecasts.forecast import forecast
from onepass_jax.forecasts.network.result import NetworkForecast
from onepass_jax.forecasts.result import Forecast, Forecasts

__all__ = [
    "CriticalBatchSize",
    "Forecast",
    "Forecasts",
    "NetworkForecast",
    "ScalingLaw",
    "Tuned",
    "TunedSchedule",
    "critical_batch_size",
    "differentiable_forecast",
    "forecast",
    "largest_stable",
    "scaling_law",
    "tune",
    "tune_schedule",
]
