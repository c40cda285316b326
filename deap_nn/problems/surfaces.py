"""The second paper's test functions and its error metric."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.support.checks import Seed, as_floats, as_generator, check_int

# Each entry is (function, input count, input range, default row count). Functions 2 to 4 are
# reconstructed from formulas that are garbled in the paper.
_SURFACES: dict[int, tuple[Callable[..., np.ndarray], int, tuple[float, float], int]] = {
    1: (np.sin, 1, (-4, 3), 150),
    2: (lambda a, b: a**2 * np.sin(a) + b**2 * np.sin(b), 2, (-4, 3), 150),
    3: (lambda a, b, c: a * b / c**2, 3, (1, 20), 200),
    4: (lambda a, b: 100 * (b - a**2) ** 2 - (1 - a) ** 2, 2, (-2, 3), 200),
}


def surface(
    number: int, n_rows: int | None = None, random_state: Seed = None
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a test function at uniform random inputs, without noise.

    ====== =============================== ======== ====
    number function                        inputs   rows
    ====== =============================== ======== ====
    1      sin x                           [-4, 3]  150
    2      x1² sin x1 + x2² sin x2         [-4, 3]  150
    3      x1 x2 / x3²                     [1, 20]  200
    4      100 (x2 - x1²)² - (1 - x1)²     [-2, 3]  200
    ====== =============================== ======== ====

    Examples
    --------
    >>> X, y = surface(2, random_state=0)
    >>> X.shape, y.shape
    ((150, 2), (150,))
    """
    number = check_int("number", number, 1, len(_SURFACES))
    function, n_inputs, limits, default_row_count = _SURFACES[number]
    n_rows = default_row_count if n_rows is None else check_int("n_rows", n_rows)
    X = as_generator(random_state).uniform(*limits, size=(n_rows, n_inputs))
    return X, function(*X.T)


def percent_error(y_true: ArrayLike, y_pred: ArrayLike, y_range: float | None = None) -> float:
    """Return the paper's error: the mean absolute error, in percent of the target's range.

    For test rows, pass the `y_range` (maximum minus minimum) of the whole sample. By default it is
    that of `y_true`.

    Examples
    --------
    >>> percent_error([0, 10], [1, 10])
    5.0
    """
    actual, predictions = as_floats("y_true", y_true), as_floats("y_pred", y_pred)
    if actual.shape != predictions.shape or not actual.size:
        raise ValueError(
            f"y_true and y_pred must have the same non-empty shape; "
            f"got {actual.shape} and {predictions.shape}."
        )
    y_range = float(np.ptp(actual)) if y_range is None else y_range
    if not y_range > 0:
        raise ValueError(f"y_range must be positive, so y_true must vary; got {y_range}.")
    return float(100 * np.abs(predictions - actual).mean() / y_range)
