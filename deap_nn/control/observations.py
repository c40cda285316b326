"""Flattening observations into vectors, and scaling them. Gymnasium is not required."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deap_nn.control.kernels import MEAN, SQUARED_CHANGES, SQUARED_DEVIATIONS, STEP_COUNT

# Zero usually has a meaning, such as upright or at rest, and a policy that is symmetric about zero
# is easier to find. So a component is centered only if its mean is at least
# _MIN_CENTERING_Z_SCORE standard deviations from zero.
_MIN_CENTERING_Z_SCORE = 4
# Moving a center changes every policy, so centers are frozen after _CENTERING_UPDATE_COUNT updates.
_CENTERING_UPDATE_COUNT = 5
# The initial scale treats an observation bound of at least _MAX_INFORMATIVE_BOUND as infinite.
_MAX_INFORMATIVE_BOUND = 1e4
_MAX_CHANGE_GAIN = 300


class ObservationPart(NamedTuple):
    """One leaf of a structured or categorical observation."""

    keys: tuple[str | int, ...]
    """The path of keys and indices to the leaf. Empty if the leaf is the whole observation."""
    size: int
    """The leaf's length in the flattened observation."""
    first: int | None = None
    """The minimum value of a categorical leaf, which is one-hot encoded. None if it is numeric."""


def write_observation(observation: Any, parts: Sequence[ObservationPart], row: np.ndarray) -> None:
    """Fill `row` as `gymnasium.spaces.flatten` would. Empty `parts` denote one numeric array."""
    if not parts:
        _write_numbers(observation, row)
    start = 0
    for keys, size, first in parts:
        value = observation
        for key in keys:
            value = value[key]
        if first is None:
            _write_numbers(value, row[start : start + size])
        elif first <= value < first + size:
            row[start : start + size] = 0.0
            row[start + int(value) - first] = 1.0
        else:
            raise ValueError(
                f"observation must be a category from {first} to {first + size - 1}; got {value!r}."
            )
        start += size


def _write_numbers(values: Any, row: np.ndarray) -> None:
    try:
        row[:] = np.asarray(values).reshape(len(row))
    except (TypeError, ValueError) as error:
        raise ValueError(f"observation must have {len(row)} numbers; got {values!r}.") from error


class ObservationScaler:
    """Running statistics of the observations, and the scaling that is derived from them.

    The attribute names are keys of checkpoint files.

    Parameters
    ----------
    limits : ndarray of shape (components,)
        Each component's maximum absolute value, which may be infinite.
    parts : sequence of ObservationPart

    Attributes
    ----------
    center, scale : ndarray of shape (components,)
        `(observation - center) * scale` has a root mean square near 1. One-hot components are not
        scaled.
    change_gain : ndarray of shape (components,)
        The factor that gives the scaled change between consecutive steps a root mean square near 1.
    """

    def __init__(self, limits: np.ndarray, parts: Sequence[ObservationPart]) -> None:
        parts = parts or [ObservationPart((), len(limits))]
        self.numeric = np.concatenate([np.full(part.size, part.first is None) for part in parts])
        self.center, self.change_gain = np.zeros(len(limits)), np.ones(len(limits))
        # Wide bounds usually overstate the observed range, hence the square root.
        limits = np.where((limits > 0) & (limits < _MAX_INFORMATIVE_BOUND), limits, 1.0)
        self.scale = 1 / np.minimum(limits, np.sqrt(limits))
        self.mean, self.variance, self.change = np.zeros((3, len(limits)))

    def update(self, statistics: np.ndarray, update_count: int) -> None:
        """Add one generation's episode `statistics`. `update_count` is the strategy's `age`.

        Earlier generations decay, so the scales rise as the policies learn to keep errors small.
        """
        statistics = statistics[np.isfinite(statistics).all(axis=(1, 2))]
        if not len(statistics):
            return
        step_counts, means = statistics[:, STEP_COUNT], statistics[:, MEAN]
        mean = means.mean(axis=0)
        variance = (statistics[:, SQUARED_DEVIATIONS] / step_counts).mean(axis=0)
        variance += means.var(axis=0)
        change = (statistics[:, SQUARED_CHANGES] / step_counts).mean(axis=0)
        # A component that stayed at zero, such as an inactive contact sensor, has no known scale.
        is_informative = self.numeric & ((mean != 0) | (variance > 0))
        is_initialized = (self.mean != 0) | (self.variance > 0)
        rate = is_informative * np.where(is_initialized, 3 / (update_count + 10), 1.0)
        shift = mean - self.mean
        self.variance += rate * (variance + (1 - rate) * shift**2 - self.variance)
        self.mean += rate * shift
        self.change += rate * (change - self.change)
        if update_count < _CENTERING_UPDATE_COUNT:
            std, distance = np.sqrt(self.variance), np.abs(self.mean)
            # Centering a constant would leave only rounding errors, which the scale would magnify.
            is_offset = (distance > _MIN_CENTERING_Z_SCORE * std) & (std > 1e-12 * distance)
            self.center = np.where(is_offset, self.mean, 0.0)
        rms = np.sqrt(self.variance + (self.mean - self.center) ** 2)
        np.divide(1, rms, out=self.scale, where=rms > 0)
        np.divide(rms, np.sqrt(self.change), out=self.change_gain, where=self.change > 0)
        np.minimum(self.change_gain, _MAX_CHANGE_GAIN, out=self.change_gain)
