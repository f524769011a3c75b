"""Hold the forecasts of small networks against plain runs of them, for 500 steps."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import onepass_jax as op
from experiments import networks
from experiments.report import Claim, Report, main, mean_and_error, panels

STEPS, RECORDED, TOLERANCE = 500, (10, 50, 100, 250, 500), 0.15


class Setting(NamedTuple):
    tx: optax.GradientTransformation
    batch_size: int
    goes_on: bool = False  # from the checkpoint's optimiser state
    is_sensible: bool = True


class Case(NamedTuple):
    """A network, how its checkpoint is trained, and what is tried from there."""

    network: nn.Module
    data: Callable[[], tuple[np.ndarray, np.ndarray]]
    training: tuple[optax.GradientTransformation, int, int]  # with its steps and its batch size
    settings: dict[str, Setting]


def _cooling(gain: float) -> optax.Schedule:
    return optax.linear_schedule(gain, 0, STEPS)


def _adaptive(gain: float, size: int, *, goes_on: bool = True) -> dict[str, Setting]:
    return {
        "Adam": Setting(optax.adam(gain), size, goes_on),
        "Adam, cooling": Setting(optax.adam(_cooling(gain)), size, goes_on),
        "Adam, a tenth": Setting(optax.adam(gain / 10), size, goes_on),
        "Adam, a third": Setting(optax.adam(gain / 3), size, goes_on),
        "fresh AdamW, cooling": Setting(optax.adamw(_cooling(gain), weight_decay=0.1), size),
        "RMSprop, a third": Setting(optax.rmsprop(gain / 3), size),
        "RMSprop, a tenth": Setting(optax.rmsprop(gain / 10), size),
    }


def _linear(gain: float, size: int) -> dict[str, Setting]:
    return {
        "SGD": Setting(optax.sgd(gain), size),
        "SGD, a tenth": Setting(optax.sgd(gain / 10), size),
        "SGD, cooling": Setting(optax.sgd(_cooling(gain)), size),
        "momentum": Setting(optax.sgd(gain / 5, 0.9), size),
        "SGD, batches of 8": Setting(optax.sgd(gain), 8, is_sensible=False),
        "SGD, thrice, large batches": Setting(optax.sgd(3 * gain), 4 * size, is_sensible=False),
    }


CASES = {
    "MLP from SGD": Case(
        networks.Perceptron(),
        lambda: networks.digits(10_000),
        (optax.sgd(0.1), 3000, 32),
        _linear(0.1, 32) | _adaptive(1e-3, 128, goes_on=False),
    ),
    "MLP from Adam": Case(
        networks.Perceptron(),
        lambda: networks.digits(10_000),
        (optax.adam(1e-3), 2000, 64),
        _adaptive(1e-3, 64),
    ),
    "convolutional": Case(
        networks.Convolutional(),
        lambda: networks.digits(6000, halved=True),
        (optax.adam(2e-3), 1500, 32),
        _linear(0.03, 32) | _adaptive(2e-3, 32),
    ),
    "transformer": Case(
        networks.Transformer(),
        lambda: networks.text(2000),
        (optax.adam(3e-3), 2000, 16),
        _linear(0.1, 16) | _adaptive(3e-3, 16),
    ),
}
_QUICK = {"MLP from SGD": ("SGD, a tenth", "SGD, cooling", "SGD, batches of 8", "Adam, cooling")}


class Outcome(NamedTuple):
    """At each recorded step. The last two are shares of the change, or of the noise's part."""

    case: str
    setting: str
    is_sensible: bool
    runs: np.ndarray
    forecast: np.ndarray
    error: np.ndarray
    stderr: np.ndarray


def changes(
    case: Case,
    data: tuple[np.ndarray, ...],
    start: networks.Checkpoint,
    setting: Setting,
    runs: int,
) -> np.ndarray:
    """The change of the loss in a plain loop, which shares no code with the forecast."""
    state = setting.tx.init(start.params)
    if setting.goes_on:  # a schedule starts anew
        state = start.state[0], *state[1:]
    advance, rng = jax.jit(networks.stepper(case.network, setting.tx)), np.random.default_rng(1)
    loss = jax.jit(lambda params, *rows: networks.log_loss(case.network, params, *rows))
    found = np.zeros((runs, len(RECORDED)))
    for run in range(runs):
        now = networks.Checkpoint(start.params, state)
        for step, rows in enumerate(
            rng.integers(len(data[0]), size=(STEPS, setting.batch_size)), 1
        ):
            now = advance(now, data[0][rows], data[1][rows])
            if step in RECORDED:
                found[run, RECORDED.index(step)] = loss(now.params, *data)
    return found - float(loss(start.params, *data))


def _outcomes(name: str, chosen: tuple[str, ...], runs: int) -> Iterator[Outcome]:
    case = CASES[name]
    data = case.data()
    start = networks.trained(case.network, data, *case.training)
    problem = op.problems.local_quadratic(case.network.apply, start.params, data, loss="log")
    for label in chosen:
        tx, batch_size, goes_on, is_sensible = setting = case.settings[label]
        mean, stderr = mean_and_error(changes(case, data, start, setting, runs))
        forecast = from_noise = np.full(len(RECORDED), np.nan)
        with warnings.catch_warnings(action="ignore", category=op.OnePassWarning):
            try:
                state = start.state if goes_on else None
                found = op.forecast(problem, tx, steps=RECORDED, batch_size=batch_size, state=state)
                forecast, from_noise = found.loss_change, found.from_noise
            except op.InputError as error:
                print(error)
        size = np.fmax(np.abs(mean), from_noise)
        outcome = Outcome(
            name, label, is_sensible, mean, forecast, (forecast - mean) / size, stderr / size
        )
        shares = " ".join(f"{x:+5.0%}" if np.isfinite(x) else "    -" for x in outcome.error)
        print(f"{name:14} {label:27} {mean[-1]:+.4f} ± {stderr[-1]:.4f}, off by {shares}")
        yield outcome


def run(quick: bool = False, runs: int = 12) -> Report:
    chosen = _QUICK if quick else {name: tuple(case.settings) for name, case in CASES.items()}
    figure, axes = panels(len(chosen))
    found, claims = [], {}
    for ax, name in zip(axes, chosen, strict=True):
        own = list(_outcomes(name, chosen[name], 4 if quick else runs))
        found += own
        ax.axline((0, 0), slope=1, color="black", ls="--", lw=1, marker="")
        for each in own:
            ax.plot(each.runs, each.forecast, ls="none")
        ax.set(title=name, xlabel="change of the loss in the runs", ylabel="forecast")
        given = [np.isfinite(each.forecast[-1]) for each in own if each.is_sensible]
        claims[f"given, {name}"] = Claim(
            f"Two in three sensible settings get a forecast at step {STEPS}: {name}.",
            3 * sum(given) >= 2 * len(given),
            f"{sum(given)} of {len(given)}",
        )
    error, stderr = np.abs([[each.error, each.stderr] for each in found]).swapaxes(0, 1)
    claims["accurate"] = Claim(
        "Each forecast that is given is within 15% of the runs, give or take two standard errors.",
        not np.any(error > TOLERANCE + 2 * stderr),
        f"{np.isfinite(error).sum()} of {error.size} were given, with a median error of "
        f"{np.nanmedian(error):.1%}; {np.sum(error > TOLERANCE)} are over 15% off the runs' mean. "
        f"At step {STEPS} the worst is {np.nanmax(error[:, -1]):.1%} off.",
    )
    return Report(figure, claims, {"steps": RECORDED, "outcomes": [x._asdict() for x in found]})


if __name__ == "__main__":
    main(run, __file__, runs=12)
