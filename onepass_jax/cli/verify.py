"""`onepass verify`: study the standard methods, print their verdicts, and draw the figure."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, cast

import typer

from onepass_jax.cli import fixed_costs
from onepass_jax.core.errors import InputError, check_choice, check_count

if TYPE_CHECKING:
    from onepass_jax.problems import Problem
    from onepass_jax.studies import StudyResult

_DEFAULT_PROBLEMS = ("gaussian", "randhie")
_PROBLEMS = (*_DEFAULT_PROBLEMS, "mean", "heteroscedastic", "logistic", "randhie-poisson")
# Off least squares, the average nears its limit as t^−⅓. On these two, its forecast comes within
# 4% after this many steps, which is more than a study spends unasked.
_SLOW_TO_AVERAGE, _LONG_HORIZON = ("logistic", "randhie-poisson"), 4_000_000


def verify(
    problem: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"One of {', '.join(_PROBLEMS)}. May be repeated."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the rows of this file instead.")
    ] = None,
    loss: Annotated[
        str | None,
        typer.Option(help="squared, log or poisson.  [default: log for two labels, else squared]"),
    ] = None,
    l2: Annotated[float | None, typer.Option(help="The penalty λ.  [default: 0]")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict.")
    ] = None,
    scale: Annotated[
        str | None,
        typer.Option(help="standard (each column) or none.  [default: standard, unless sparse]"),
    ] = None,
    runs: Annotated[int | None, typer.Option(help="[default: enough for a verdict]")] = None,
    steps: Annotated[int | None, typer.Option(help="[default: from theory, by method]")] = None,
    seed: Annotated[int, typer.Option(help="Seed of the draws.")] = 0,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Folder for the figure and the results.")
    ] = Path("onepass-verify"),
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the runs here, and resume from them.")
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the hosts of a Slurm job or a TPU pod.")
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Or join by hand: process 0's address,")
    ] = None,
    num_processes: Annotated[int | None, typer.Option(help="how many processes there are,")] = None,
    process_id: Annotated[int | None, typer.Option(help="and which this is, from 0.")] = None,
    engine: Annotated[
        str, typer.Option(help="xla, or fused for many steps in one CUDA kernel.")
    ] = "xla",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check that the error of each method falls as theory predicts.

    With no options, study a Gaussian regression and the RAND health data. The exit status is 0
    only if every verdict is a pass.
    """
    if data is None and (loss, l2, target, scale) != (None,) * 4:
        raise InputError("--loss, --l2, --target and --scale describe a file. Add --data.")
    if data is not None and problem:
        raise InputError("Give --problem or --data, not both.")
    names = [check_choice("problem", name, _PROBLEMS) for name in problem or _DEFAULT_PROBLEMS]
    chosen = cast(Literal["xla", "fused"], check_choice("engine", engine, ("xla", "fused")))
    for name, count in (("--runs", runs), ("--steps", steps)):
        check_count(name, 1 if count is None else count)
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, but is {seed}.")

    request = _Request(seed, runs, steps, chosen, checkpoint, out)
    _join_hosts(distributed, coordinator, num_processes, process_id)
    results = []
    with contextlib.ExitStack() as stack:
        import jax

        is_done: dict[str, Callable[[], bool]] = {}
        if data is None:
            fixed_costs.dispatch_in_place()
        is_default = not (problem or data or runs or steps or checkpoint)
        if is_default and jax.default_backend() == "cpu" and jax.process_count() == 1:
            work = functools.partial(request.study, names[-1], progress=False)
            is_done[names[-1]] = stack.enter_context(fixed_costs.in_second_process(work))
        if data is None:
            stack.enter_context(fixed_costs.on_small_arrays())
        from onepass_jax.studies import StudyResult

        given = None if data is None else _file_problem(data, loss, l2 or 0.0, target, scale)
        reports = jax.process_index() == 0
        if reports:
            out.mkdir(parents=True, exist_ok=True)  # before the work, so a bad folder costs none
        for name in dict.fromkeys(names) if data is None else ["data"]:
            is_saved = name in is_done and is_done[name]()
            results.append(
                StudyResult.load(request.path(name)) if is_saved else request.study(name, given)
            )
            if reports and not as_json:
                typer.echo(f"{results[-1].summary()}\n")
        if reports:
            _draw_and_conclude(results, out / "verify.png", as_json)
    if not all(result.passed for result in results):
        raise typer.Exit(1)


class _Request(NamedTuple):
    """What the studies of one command share."""

    seed: int
    runs: int | None
    steps: int | None
    engine: Literal["xla", "fused"]
    checkpoint: Path | None
    out: Path

    def path(self, name: str) -> Path:
        return self.out / f"{name}.npz"

    def study(
        self, name: str, problem: "Problem | None" = None, progress: bool | None = None
    ) -> "StudyResult":
        """Study the problem, or else the one of this name, and save the result."""
        import jax

        from onepass_jax.studies import study

        problem = problem or _named_problem(name)
        is_long = name in _SLOW_TO_AVERAGE and not self.steps
        result = study(
            problem,
            _with_long_average(problem) if is_long else None,
            key=jax.random.key(self.seed),
            runs=self.runs,
            steps=self.steps,
            checkpoint=self.checkpoint and self.checkpoint / name,
            progress=progress,
            engine=self.engine,
        )
        result.save(self.path(name))
        return result


def _with_long_average(problem: "Problem") -> dict[str, Any]:
    from onepass_jax.methods.standard import standard_methods

    standard = standard_methods(problem, 1)
    assert standard.asgd.method is not None
    longer = dataclasses.replace(standard.asgd.method, steps=_LONG_HORIZON)
    return {name: longer if name == "asgd" else name for name in standard.available}


def _join_hosts(
    detect: bool, coordinator: str | None, count: int | None, index: int | None
) -> None:
    import jax

    if (coordinator, count, index) == (None, None, None):
        if detect:
            try:
                jax.distributed.initialize()
            except ValueError as error:
                raise InputError(f"Found no cluster ({error}). Use --coordinator.") from error
        return
    if detect or coordinator is None or count is None or index is None or not 0 <= index < count:
        raise InputError(
            "Give either --distributed, or all of --coordinator, --num-processes and a "
            "--process-id below that number."
        )
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # and not every interface
    )


def _draw_and_conclude(results: list["StudyResult"], path: Path, as_json: bool) -> None:
    from onepass_jax.plots.style import panels, save_figure

    figure, axes = panels(len(results))
    for result, ax in zip(results, axes, strict=True):
        result.plot(ax)
    save_figure(figure, path)
    report = {"studies": [_as_dict(result) for result in results], "figure": str(path)}
    typer.echo(json.dumps(report, allow_nan=False) if as_json else f"Figure: {path}")


def _named_problem(name: str) -> "Problem":
    import numpy as np

    from onepass_jax import problems

    spectrum = np.geomspace(1, 0.1, 10)
    slope = np.eye(10)[-1] / np.sqrt(spectrum[-1])
    makers: dict[str, Callable[[], Problem]] = {
        "gaussian": lambda: problems.gaussian_regression(spectrum),
        "randhie": problems.randhie,
        "mean": lambda: problems.gaussian_mean(np.ones(10)),
        "heteroscedastic": lambda: problems.gaussian_regression(
            spectrum, noise_std=0, noise_slope=slope
        ),
        "logistic": lambda: problems.logistic_regression(spectrum),
        "randhie-poisson": lambda: problems.randhie(loss="poisson"),
    }
    return makers[name]()


def _file_problem(
    path: Path, loss: str | None, l2: float, target: str | None, scale: str | None
) -> "Problem":
    import numpy as np

    from onepass_jax import data, problems

    x, y = data.read(path, target=target)
    loss = loss or ("log" if len(np.unique(y)) == 2 else "squared")
    scale = scale or ("standard" if isinstance(x, np.ndarray) else "none")
    scale = None if check_choice("scale", scale, ("standard", "none")) == "none" else scale
    name = f"{path.name}{', standardised' if scale else ''}, {loss} loss"
    try:
        return problems.from_data((x, y), loss=loss, l2=l2, scale=scale, name=name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _as_dict(result: "StudyResult") -> dict[str, Any]:
    def finite(value: float) -> float | None:
        return value if math.isfinite(value) else None

    methods = [
        {
            "method": method.name,
            "steps": int(method.t[-1]),
            "measured": finite(method.measured),
            "stderr": finite(method.stderr),
            "limit": method.limit,
            "forecast": method.forecast and method.t[-1] * method.forecast.squared_error[-1],
            "follows_forecast": method.follows_forecast,
            "diverged": method.diverged,
            "verdict": method.verdict,
            "reason": method.reason,
            "engine": method.engine,
        }
        for method in result.methods.values()
    ]
    return {
        "problem": result.problem,
        "runs": result.runs,
        "efficient_limit": result.efficient_limit,
        "methods": methods,
    }
