"""Environments whose episodes run in compiled code, including double pole balancing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted
from numpy.typing import ArrayLike

from deap_nn.control.environments import MAX_OBSERVATION_SIZE, Environment, Episodes, Spaces
from deap_nn.control.kernels import STATISTICS_ROWS, KernelLayout, compute_action, update_statistics
from deap_nn.control.policy import PolicyLayout
from deap_nn.networks.kernels.jit import helper, kernel
from deap_nn.support.checks import as_floats, check_int


class CompiledEnvironment(Environment):
    """An environment that two functions define, for `control.toolbox`. It needs no Gymnasium.

    Parameters
    ----------
    start : callable
        `start(rng)` returns an episode's initial state, a vector of floats. It is not compiled.
    step : callable
        `step(state, action, rng)` updates `state` in place, and returns the reward and whether
        the episode has ended. Numba compiles it. `action` is a float32 vector; a discrete action is
        its only entry.
    actions : int or (low, high)
        The number of discrete actions, or the bounds of continuous ones.
    max_steps : int
    observed : sequence of int, optional
        The indices of the state that a policy observes. By default, all.
    deterministic : bool
        Set it if neither function draws from `rng`. A policy then runs only one episode.
    """

    worker_kind = "threads"

    def __init__(
        self,
        start: Callable[[np.random.Generator], ArrayLike],
        step: Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[float, bool]],
        *,
        actions: int | tuple[ArrayLike, ArrayLike],
        max_steps: int,
        observed: Sequence[int] | None = None,
        deterministic: bool = False,
    ) -> None:
        self.start = start
        # Without `boundscheck`, an invalid index would silently read or overwrite other memory.
        self.step = step if is_jitted(step) else numba.njit(step, boundscheck=True)
        self.max_steps, self.deterministic = check_int("max_steps", max_steps), deterministic
        self.n_states = np.size(start(np.random.default_rng(0)))
        observed = range(self.n_states) if observed is None else observed
        check_int("The length of observed", len(observed), 1, MAX_OBSERVATION_SIZE)
        self.observed = np.array([check_int("observed", i, 0, self.n_states - 1) for i in observed])
        limits = np.full(len(self.observed), np.inf)
        if isinstance(actions, Sequence):
            bounds = (np.atleast_1d(as_floats("actions", bound)) for bound in actions)
            low, high = map(np.array, np.broadcast_arrays(*bounds))
            if not (low <= high).all():
                raise ValueError(f"actions must be (low, high) with low <= high; got {actions!r}.")
            self.spaces = Spaces(limits, (), "continuous", low, high)
        else:
            last_action = check_int("actions", actions) - 1
            self.spaces = Spaces(limits, (), "discrete", np.array(0), np.array(last_action))

    def identity(self) -> object:
        # Numba's dispatcher contains compilation state, so the Python function represents `step`.
        step: Any = self.step
        return self.start, step.py_func, self.observed, self.max_steps, self.deterministic

    def run_episodes(
        self, layout: PolicyLayout, parameters: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> Episodes:
        rewards = np.zeros(len(seeds))
        statistics = np.zeros((len(seeds), len(STATISTICS_ROWS), len(self.observed)))
        for i, seed in enumerate(seeds):
            rng = np.random.default_rng(seed)
            state = np.array(self.start(rng), dtype=float)
            if state.shape != (self.n_states,):
                raise ValueError(f"start must return {self.n_states} numbers; got {state!r}.")
            task = self.step, state, rng, self.observed, self.max_steps
            policy = layout.kernel_layout, parameters[i].copy(), np.zeros(layout.n_memory)
            rewards[i] = _run_episode(*task, *policy, statistics[i])
        return Episodes(rewards, statistics)


# Not a `kernel`: it is specialized for each `step`, which Numba's disk cache cannot look up.
@numba.njit(nogil=True)
def _run_episode(
    step: Any,
    state: np.ndarray,
    rng: np.random.Generator,
    observed: np.ndarray,
    max_steps: int,
    layout: KernelLayout,
    parameters: np.ndarray,
    memory: np.ndarray,
    statistics: np.ndarray,
) -> float:
    widths, _, _, bounds, _ = layout
    observation, activations = np.empty(len(observed)), np.empty(widths.sum())
    action = np.empty(len(bounds), dtype=np.float32)
    total = 0.0
    for _ in range(max_steps):
        for i in range(len(observed)):
            observation[i] = state[observed[i]]
        update_statistics(observation, statistics)
        compute_action(layout, parameters, observation, memory, activations, action)
        reward, is_finished = step(state, action, rng)
        total += reward
        if is_finished:
            break
    return total


# Double pole balancing, with Wieland's equations of motion, in SI units.
_GRAVITY = -9.8
_CART_MASS, _TRACK_FRICTION, _HINGE_FRICTION = 1.0, 5e-4, 2e-6
_LONG_POLE, _SHORT_POLE = (0.1, 0.5), (0.01, 0.05)  # (mass, half length)
_MAX_FORCE = 10.0
_MIN_FORCE = _MAX_FORCE / 256
_MAX_POSITION, _MAX_ANGLE, _INITIAL_ANGLE = 2.4, math.radians(36), math.radians(4)
_TIME_STEP, _TIME_STEPS_PER_ACTION = 0.01, 2

_PoleState = tuple[float, float, float, float, float, float]


def double_pole(velocities: bool = True, max_steps: int = 100_000) -> CompiledEnvironment:
    """Return double pole balancing as in Gomez, Schmidhuber and Miikkulainen (2008).

    Poles of 1 m and 0.1 m stand on a cart, the longer at 4 degrees. Every 0.02 s the policy applies
    a force with a magnitude from 10/256 N to 10 N. The reward is the number of steps for which both
    poles stay within 36 degrees and the cart stays on its track of 4.8 m.

    The state is the cart's position and velocity, then each pole's angle and angular velocity.

    Parameters
    ----------
    velocities : bool
        Whether the policy observes the velocities. If not, it needs `recurrent=True`.
    max_steps : int
        The reward at which the task is solved.
    """
    return CompiledEnvironment(
        _start_poles,
        _step_poles,
        actions=(-_MAX_FORCE, _MAX_FORCE),
        max_steps=max_steps,
        observed=range(0, 6, 1 if velocities else 2),
        deterministic=True,
    )


def _start_poles(rng: np.random.Generator) -> list[float]:
    return [0.0, 0.0, _INITIAL_ANGLE, 0.0, 0.0, 0.0]


@helper
def _compute_pole_terms(pole: tuple[float, float], angle: float, omega: float) -> tuple[float, ...]:
    """Return a pole's effective force and mass, its cosine, and its gravity and friction term."""
    mass, half_length = pole
    sine, cosine = math.sin(angle), math.cos(angle)
    term = _HINGE_FRICTION * omega / (mass * half_length) + _GRAVITY * sine
    force = mass * (half_length * omega * omega * sine + 0.75 * cosine * term)
    return force, mass * (1 - 0.75 * cosine * cosine), cosine, term


@helper
def _compute_derivatives(state: _PoleState, force: float) -> _PoleState:
    # Suffix 1 is the long pole, and 2 the short one. Omega and alpha are the angle's derivatives.
    _, velocity, angle_1, omega_1, angle_2, omega_2 = state
    force_1, mass_1, cosine_1, term_1 = _compute_pole_terms(_LONG_POLE, angle_1, omega_1)
    force_2, mass_2, cosine_2, term_2 = _compute_pole_terms(_SHORT_POLE, angle_2, omega_2)
    total_force = force - _TRACK_FRICTION * np.sign(velocity) + force_1 + force_2
    acceleration = total_force / (_CART_MASS + mass_1 + mass_2)
    alpha_1 = -0.75 * (acceleration * cosine_1 + term_1) / _LONG_POLE[1]
    alpha_2 = -0.75 * (acceleration * cosine_2 + term_2) / _SHORT_POLE[1]
    return velocity, acceleration, omega_1, alpha_1, omega_2, alpha_2


@helper
def _advance_state(state: np.ndarray, derivatives: _PoleState, seconds: float) -> _PoleState:
    return (
        state[0] + seconds * derivatives[0],
        state[1] + seconds * derivatives[1],
        state[2] + seconds * derivatives[2],
        state[3] + seconds * derivatives[3],
        state[4] + seconds * derivatives[4],
        state[5] + seconds * derivatives[5],
    )


@kernel
def _step_poles(
    state: np.ndarray, action: np.ndarray, rng: np.random.Generator
) -> tuple[float, bool]:
    force = math.copysign(max(abs(float(action[0])), _MIN_FORCE), action[0])
    for _ in range(_TIME_STEPS_PER_ACTION):  # The classical Runge-Kutta method.
        current = state[0], state[1], state[2], state[3], state[4], state[5]
        k1 = _compute_derivatives(current, force)
        k2 = _compute_derivatives(_advance_state(state, k1, _TIME_STEP / 2), force)
        k3 = _compute_derivatives(_advance_state(state, k2, _TIME_STEP / 2), force)
        k4 = _compute_derivatives(_advance_state(state, k3, _TIME_STEP), force)
        for i in range(6):
            state[i] += _TIME_STEP / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i])
    is_upright = abs(state[2]) <= _MAX_ANGLE and abs(state[4]) <= _MAX_ANGLE
    is_balanced = is_upright and abs(state[0]) <= _MAX_POSITION
    return 1.0 if is_balanced else 0.0, not is_balanced
