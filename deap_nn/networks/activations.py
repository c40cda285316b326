"""The built-in activation functions, and the `Activation` class for user-defined ones.

These NumPy implementations are traced for export. `kernels.activations` has the compiled ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from deap_nn.networks.compiled_part import CompiledPart
from deap_nn.networks.kernels import activations as codes
from deap_nn.networks.kernels.callbacks import Callback
from deap_nn.support.checks import check_derivative, check_elementwise

# Inputs for validating user-defined functions. The irrational factor avoids round numbers, where
# functions are often not differentiable.
_TEST_POINTS = np.linspace(-3.1, 3.3, 12) * 0.9**0.5


@dataclass(frozen=True, repr=False)
class Activation(CompiledPart):
    """A neuron's activation function. It is accepted wherever an activation's name is.

    Parameters
    ----------
    name : str
    function : callable
        An elementwise function of a NumPy array.
    slope : callable, optional
        Its derivative, which gradient-based training requires.

    Examples
    --------
    >>> Activation("cube", lambda z: z**3, slope=lambda z: 3 * z**2)
    Activation('cube')
    """

    name: str
    function: Callable[[Any], Any]
    slope: Callable[[Any], Any] | None = None
    built_in_code: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.built_in:
            return
        if not isinstance(self.name, str) or not self.name or self.name in ACTIVATIONS:
            raise ValueError(
                f"name must be a non-empty string that is not in {ACTIVATIONS}; got {self.name!r}."
            )
        check_elementwise(f"The activation {self.name!r}", self.function, _TEST_POINTS)
        if self.slope is not None:
            check_derivative(f"The slope of {self.name!r}", self.function, self.slope, _TEST_POINTS)

    def __str__(self) -> str:
        return self.name

    @property
    def differentiable(self) -> bool:
        return self.built_in or self.slope is not None

    @cached_property
    def symmetric(self) -> bool:
        """Whether the function is even, or odd up to an additive constant."""
        values, mirrored = (self.function(sign * _TEST_POINTS) for sign in (1, -1))
        return bool(min(np.ptp(values + mirrored), np.ptp(values - mirrored)) < 1e-9)

    @property
    def code(self) -> int:
        """The integer that identifies this activation in the kernels."""
        return self._callback.address if self.built_in_code is None else self.built_in_code

    @cached_property
    def _callback(self) -> Callback:
        def apply_activation(values: np.ndarray, derivatives: np.ndarray) -> None:
            derivatives[:] = 0 if self.slope is None else self.slope(values)
            values[:] = self.function(values)

        return Callback(apply_activation)


def _apply_sigmoid(z: Any) -> Any:
    # Unlike 1 / (1 + exp(-z)), this cannot overflow.
    return (1 + np.tanh(z / 2)) / 2


def _apply_gaussian(z: Any) -> Any:
    return np.exp(-(z**2))


def _apply_relu(z: Any) -> Any:
    return np.maximum(z, 0)


def _apply_silu(z: Any) -> Any:
    return z * _apply_sigmoid(z)


def _apply_linear(z: Any) -> Any:
    return z


_BUILT_IN = {
    activation.name: activation
    for activation in [
        Activation("sigmoid", _apply_sigmoid, built_in_code=codes.SIGMOID),
        Activation("tanh", np.tanh, built_in_code=codes.TANH),
        Activation("gaussian", _apply_gaussian, built_in_code=codes.GAUSSIAN),
        Activation("sine", np.sin, built_in_code=codes.SINE),
        Activation("relu", _apply_relu, built_in_code=codes.RELU),
        Activation("silu", _apply_silu, built_in_code=codes.SILU),
        Activation("linear", _apply_linear, built_in_code=codes.LINEAR),
    ]
}
ACTIVATIONS = tuple(_BUILT_IN)
"""The names of the built-in activations."""


def as_activation(activation: str | Activation, argument: str = "activation") -> Activation:
    """Return the `Activation` with a built-in name. An `Activation` is returned unchanged."""
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str) or activation not in _BUILT_IN:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"{argument} must be one of {names} or an Activation; got {activation!r}.")
    return _BUILT_IN[activation]
