"""From scores for each seed to curves with error bars, and to claims.

Bars and ± are one standard error over the seeds. Seeds split the same data again, so the bars leave
out the luck of the data set. A comparison holds if Student's 95% interval for the difference,
paired by seed, is above zero.
"""

from typing import Any

import numpy as np
import scipy.stats

from experiments.report import Claim, mean_and_error


def plus_minus(samples: Any, digits: int = 2) -> str:
    mean, error = mean_and_error(samples)
    return f"{mean:,.{digits}f} ± {error:,.{digits}f}"


def exceeds(text: str, larger: Any, smaller: Any, unit: str, digits: int = 2) -> Claim:
    """It holds if Student's 95% interval for the difference, paired by seed, is above zero."""
    gaps = np.subtract(larger, smaller)
    gap, error = mean_and_error(gaps)
    held = gap > scipy.stats.t.ppf(0.975, len(gaps) - 1) * error
    first, second, difference = (plus_minus(x, digits) for x in (larger, smaller, gaps))
    return Claim(text, bool(held), f"{unit}: {first} against {second}; difference {difference}")


def curves(ax: Any, x: Any, samples: dict[str, Any], **settings: Any) -> None:
    """A curve for each name, from an array (seeds, x). The bars are standard errors."""
    for name, values in samples.items():
        ax.errorbar(x, *mean_and_error(values), label=name, capsize=2)
    ax.set(**settings)
    if len(samples) > 1:
        ax.legend(fontsize=8)


def dots(ax: Any, samples: dict[str, Any], **settings: Any) -> None:
    """A row for each name, with its mean and standard error over each seed's own value."""
    for name, values in samples.items():
        mean, error = mean_and_error(values)
        ax.plot(values, [name] * len(values), "|", color="0.7", markersize=10)
        ax.errorbar(mean, name, xerr=error, fmt="o", color="C0", capsize=3)
    ax.set(ylim=(len(samples) - 0.5, -0.5), **settings)
