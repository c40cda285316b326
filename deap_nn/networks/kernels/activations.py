"""The built-in activations of `networks.activations`, compiled."""

from numpy import ndarray as Array

from deap_nn.networks.kernels.callbacks import invoke_callback
from deap_nn.networks.kernels.elementary import exp, sin
from deap_nn.networks.kernels.jit import ONE, TWO, ZERO, helper

SIGMOID, TANH, GAUSSIAN, SINE, RELU, SILU, LINEAR = range(7)


@helper
def apply_activation(code: int, values: Array, derivatives: Array) -> None:
    """Apply the activation `code` to `values` in place, and fill `derivatives`.

    The `code` of a user-defined activation is the address of its `Callback`.
    """
    if code in (SIGMOID, TANH):
        # tanh z = 2 sigmoid(2 z) - 1
        gain = ONE if code == SIGMOID else TWO
        for i in range(len(values)):
            sigmoid = ONE / (ONE + exp(-gain * values[i]))
            values[i] = gain * sigmoid + (ONE - gain)
            derivatives[i] = gain * gain * sigmoid * (ONE - sigmoid)
    elif code == GAUSSIAN:
        for i in range(len(values)):
            z = values[i]
            gaussian = exp(-z * z)
            values[i] = gaussian
            derivatives[i] = -TWO * z * gaussian
    elif code == SINE:
        for i in range(len(values)):
            z = values[i]
            half_angle_sine = sin(z / TWO)
            values[i] = sin(z)
            derivatives[i] = ONE - TWO * half_angle_sine * half_angle_sine
    elif code == RELU:
        for i in range(len(values)):
            z = values[i]
            values[i] = z if z > ZERO else ZERO
            derivatives[i] = ONE if z > ZERO else ZERO
    elif code == SILU:
        for i in range(len(values)):
            z = values[i]
            sigmoid = ONE / (ONE + exp(-z))
            values[i] = z * sigmoid
            derivatives[i] = sigmoid * (ONE + z * (ONE - sigmoid))
    elif code == LINEAR:
        for i in range(len(values)):
            derivatives[i] = ONE
    else:
        invoke_callback(code, (values, derivatives))
