"""The error that rare large gradients may add to an adaptive optimiser's, beyond any closure.

Until a run meets one of a parameter's rare large gradients, its sum of squares is tiny, and it
drifts at full speed in a direction that no moments tell. Only the size of that drift is known, so
it enters the uncertainty and not the forecast, and it fades as the optimiser forgets.
"""

import numpy as np

# The runs that drifted furthest then have large sums of squares, so they forget more slowly than
# a variance does, whose pace is 2. On the RAND data, studies show a pace of about this.
_PACE = 0.7
_GAUSSIAN_KURTOSIS = 9  # of a product of two normal numbers, for which the closures suffice


class RareGradientDrift:
    """The squared error of that drift, which is told of each leap so that it can fade.

    Args:
        kurtosis: Of each entry of a batch's gradient.
        speed: The mean square of each parameter's first move.
        point: Where the parameters are in x.
    """

    def __init__(self, kurtosis: np.ndarray, speed: np.ndarray, point: slice) -> None:
        self._waiting = np.maximum(kurtosis - _GAUSSIAN_KURTOSIS, 0) / 3  # cycles between them
        self._speed, self._point = speed, point
        self._forgotten = np.zeros(len(speed))

    def pass_time(self, start: int, end: int, jacobian: np.ndarray) -> None:
        if self.squared_error(np.inf) > 0:
            cycles = np.clip(end - self._waiting, 0, end - start)
            self._forgotten += _PACE * cycles * self._pull(jacobian)

    def squared_error(self, time: float) -> float:
        left = np.where(self._forgotten < 50, np.exp(-self._forgotten), 0)
        return float(np.sum(self._speed * np.minimum(time, self._waiting) ** 2 * left))

    def _pull(self, jacobian: np.ndarray) -> np.ndarray:
        """The share of each parameter's error that a cycle removes, once momenta have followed."""
        slope, own = np.nan_to_num(jacobian) - np.eye(len(jacobian)), np.zeros(len(jacobian), bool)
        own[self._point] = True
        rest = ~own & (np.diag(slope) < -0.02)  # slower state takes no part in time
        followed = np.linalg.lstsq(slope[rest][:, rest], slope[rest][:, own])[0]
        return np.clip(np.diag(slope[own][:, rest] @ followed - slope[own][:, own]), 0, 1)
