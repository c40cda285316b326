"""The built-in losses, and the `Loss` class for user-defined ones.

These are the NumPy implementations. `kernels.losses` has the compiled ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import special

from deap_nn.networks.compiled_part import CompiledPart
from deap_nn.networks.kernels import losses as codes
from deap_nn.networks.kernels.callbacks import Callback
from deap_nn.networks.kernels.losses import LossCode
from deap_nn.networks.links import NUMERIC_LINKS, Link, apply_link, ignore_underflow, invert_link
from deap_nn.support.checks import check_choice, check_derivative, check_elementwise, check_real

ElementwiseFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

_TEST_POINTS = np.linspace(-2.1, 2.3, 12) * 0.9**0.5, np.linspace(1.7, 0.4, 12)


@dataclass(frozen=True, repr=False)
class Loss(CompiledPart):
    """An elementwise loss function. Pass it as `loss` to a regressor or a toolbox.

    Its functions take standardized arrays `(scores, y)`, so one loss suits targets of any scale.
    With the identity link both are `(value - mean) / standard deviation`, with outliers clipped for
    those statistics. With the log link, `y` is the target divided by its mean, and `scores` is the
    logarithm of the prediction divided by that mean.

    Parameters
    ----------
    name : str
    value : callable
        The elementwise loss, which is minimal, but not necessarily 0, for an exact prediction.
    gradient : callable
        Its derivative with respect to the score.
    curvature : callable, optional
        Its second derivative, or a positive approximation. By default 1, as for squared error.
    link : {"identity", "log"}

    Examples
    --------
    >>> Loss("log-cosh", lambda s, y: np.log(np.cosh(s - y)), lambda s, y: np.tanh(s - y))
    Loss('log-cosh')
    """

    name: str
    value: ElementwiseFunction
    gradient: ElementwiseFunction
    curvature: ElementwiseFunction | None = None
    link: Link = "identity"
    built_in_code: int | None = field(default=None, kw_only=True)
    quantile: float | None = field(default=None, kw_only=True)
    """The quantile of the target that this loss predicts, if it predicts one."""

    def __post_init__(self) -> None:
        if self.built_in:
            return
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name must be a non-empty string; got {self.name!r}.")
        check_choice("link", self.link, NUMERIC_LINKS)
        check_elementwise(f"The loss {self.name!r}", self.value, *_TEST_POINTS)
        check_derivative(f"The gradient of {self.name!r}", self.value, self.gradient, *_TEST_POINTS)
        if self.curvature is not None:
            check_elementwise(f"The curvature of {self.name!r}", self.curvature, *_TEST_POINTS)

    @property
    def numeric(self) -> bool:
        """Whether this is a regression loss."""
        return self.link in NUMERIC_LINKS

    @property
    def additive(self) -> bool:
        """Whether the link is the identity."""
        return self.link == "identity"

    @property
    def multiplicative(self) -> bool:
        """Whether scores are the logarithms of the predictions."""
        return self.link == "log"

    @property
    def exclusive(self) -> bool:
        """Whether the outputs are mutually exclusive classes."""
        return self.link == "softmax"

    @property
    def quadratic(self) -> bool:
        """Whether this is squared error, which one Newton step minimizes."""
        return self.built_in_code == codes.SQUARED

    @property
    def predicts_mean(self) -> bool:
        """Whether the minimizer is known to be the target's mean, or the class frequencies."""
        return self.built_in and self.quantile is None

    @property
    def error_name(self) -> str:
        """The name of the quantity that `error` returns, for axis labels and tables."""
        if self.quadratic:
            return "RMSE / deviation"
        return self.name.replace("_", " ") if "_" in self.name else f"{self.name} loss"

    @property
    def code(self) -> LossCode:
        """This loss in the form that kernels accept."""
        code = self._callback.address if self.built_in_code is None else self.built_in_code
        return LossCode(code, np.float32(self.quantile or 0), self.numeric, self.exclusive)

    def error(self, mean_loss: Any) -> Any:
        """Convert `mean_loss` to the reported error, which is the RMSE for squared error."""
        return np.sqrt(2 * mean_loss) if self.quadratic else mean_loss

    @ignore_underflow
    def excess(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the elementwise loss minus that of an exact prediction, so that 0 is optimal."""
        if self.built_in:
            return self.value(scores, y)
        exact_scores = (
            _clip_log_scores(invert_link(y.astype(float), self.link)) if self.multiplicative else y
        )
        return self.value(scores, y) - self.value(exact_scores, y)

    @ignore_underflow
    def derivatives(self, scores: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the elementwise gradient and curvature.

        For softmax the curvature is the probability p, and the Hessian is diag(p) - p p'.
        """
        gradient = self.gradient(scores, y)
        if self.curvature is None:
            return gradient, np.ones_like(gradient)
        return gradient, np.maximum(self.curvature(scores, y), np.full_like(gradient, 1e-12))

    def check_targets(self, y: np.ndarray) -> None:
        """Raise ValueError if `y` is outside the domain of the loss."""
        if self.built_in_code == codes.LOGISTIC and ((y < 0) | (y > 1)).any():
            raise ValueError("y must lie between 0 and 1 for task='multilabel'.")
        if self.built_in_code == codes.GAMMA and (y <= 0).any():
            raise ValueError(f"y must be positive for loss='gamma'; got {y.min():g}.")
        if self.multiplicative and ((y < 0).any() or not y.any()):
            raise ValueError(
                f"y must not be negative or all zero for loss={self.name!r}; "
                f"its minimum is {y.min():g}."
            )

    @cached_property
    def _callback(self) -> Callback:
        def evaluate(scores: np.ndarray, y: np.ndarray, *results: np.ndarray) -> None:
            arrays = [self.excess(scores, y)] if len(results) == 1 else self.derivatives(scores, y)
            for result, values in zip(results, arrays, strict=True):
                result[:] = values

        return Callback(evaluate)


@ignore_underflow
def _compute_half_squared_error(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 0.5 * (scores - y) ** 2


def _compute_pinball(scores: np.ndarray, y: np.ndarray, quantile: float) -> np.ndarray:
    """Return twice the pinball loss, which equals the absolute error at `quantile=0.5`."""
    return (scores - y) * _compute_pinball_gradient(scores, y, quantile)


def _compute_pinball_gradient(scores: np.ndarray, y: np.ndarray, quantile: float) -> np.ndarray:
    return 2 * ((scores > y) - quantile)


def _compute_pinball_curvature(scores: np.ndarray, y: np.ndarray, quantile: float) -> np.ndarray:
    """Return the IRLS weight, because the pinball loss has no second derivative to use."""
    residuals = np.maximum(np.abs(scores - y), codes.MIN_RESIDUAL)
    return np.abs(_compute_pinball_gradient(scores, y, quantile)) / residuals


def _clip_log_scores(scores: np.ndarray) -> np.ndarray:
    return np.clip(scores, -codes.MAX_LOG_SCORE, codes.MAX_LOG_SCORE)


def _compute_rate(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.exp(_clip_log_scores(scores))


def _compute_half_poisson_deviance(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return special.xlogy(y, y) - y * (_clip_log_scores(scores) + 1) + _compute_rate(scores, y)


def _compute_poisson_gradient(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _compute_rate(scores, y) - y


def _compute_half_gamma_deviance(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y / _compute_rate(scores, y) - np.log(y) + _clip_log_scores(scores) - 1


def _compute_gamma_gradient(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 1 - y / _compute_rate(scores, y)


@ignore_underflow
def _compute_binary_log_loss(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, scores) - y * scores


def _compute_binary_gradient(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return special.expit(scores) - y


@ignore_underflow
def _compute_binary_curvature(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return special.expit(scores) * special.expit(-scores)


@ignore_underflow
def _compute_log_loss(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    # Reduce over a list of columns, because NumPy reduces short rows slowly.
    shifted = scores.T - np.maximum.reduce(list(scores.T))
    return y * (np.log(np.add.reduce(list(np.exp(shifted)))) - shifted).T


def _compute_probabilities(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return apply_link(scores, "softmax")


def _compute_log_loss_gradient(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _compute_probabilities(scores, y) - y


def _create_quantile_loss(name: str, quantile: float) -> Loss:
    value, gradient, curvature = (
        partial(function, quantile=quantile)
        for function in (_compute_pinball, _compute_pinball_gradient, _compute_pinball_curvature)
    )
    return Loss(name, value, gradient, curvature, built_in_code=codes.QUANTILE, quantile=quantile)


SQUARED_ERROR = Loss(
    "squared_error", _compute_half_squared_error, np.subtract, built_in_code=codes.SQUARED
)
ABSOLUTE_ERROR = _create_quantile_loss("absolute_error", 0.5)
_POISSON = Loss(
    "poisson",
    _compute_half_poisson_deviance,
    _compute_poisson_gradient,
    _compute_rate,
    "log",
    built_in_code=codes.POISSON,
)
_GAMMA = Loss(
    "gamma",
    _compute_half_gamma_deviance,
    _compute_gamma_gradient,
    None,
    "log",
    built_in_code=codes.GAMMA,
)
LOG_LOSS = Loss(
    "log_loss",
    _compute_log_loss,
    _compute_log_loss_gradient,
    _compute_probabilities,
    "softmax",
    built_in_code=codes.SOFTMAX,
)
BINARY_LOG_LOSS = Loss(
    "binary_log_loss",
    _compute_binary_log_loss,
    _compute_binary_gradient,
    _compute_binary_curvature,
    "sigmoid",
    built_in_code=codes.LOGISTIC,
)

_REGRESSION_LOSSES = {loss.name: loss for loss in (SQUARED_ERROR, ABSOLUTE_ERROR, _POISSON, _GAMMA)}
LOSSES = (*_REGRESSION_LOSSES, "quantile")
"""The names of the built-in regression losses."""

DEFAULT_LOSSES = {loss.link: loss for loss in (SQUARED_ERROR, _POISSON, BINARY_LOG_LOSS, LOG_LOSS)}
"""The default loss of each link."""


def as_loss(loss: str | Loss, quantile: float | None = None) -> Loss:
    """Return the `Loss` with a name in `LOSSES`. The name "quantile" requires `quantile`.

    A `Loss` is returned unchanged.

    Examples
    --------
    >>> as_loss("quantile", 0.9)
    Loss('quantile')
    """
    if not isinstance(loss, Loss):
        check_choice("loss, unless it is a Loss,", loss, LOSSES)
    if (loss == "quantile") != (quantile is not None):
        raise ValueError(
            "loss='quantile' and a quantile, such as 0.9, go together; "
            f"got loss={loss!r} and quantile={quantile!r}."
        )
    if quantile is None:
        return loss if isinstance(loss, Loss) else _REGRESSION_LOSSES[loss]
    if not 0 < check_real("quantile", quantile) < 1:
        raise ValueError(f"quantile must lie between 0 and 1, such as 0.9; got {quantile!r}.")
    return _create_quantile_loss("quantile", float(quantile))
