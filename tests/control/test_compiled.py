import numpy as np
import pytest
from scipy.integrate import solve_ivp

from deap_nn import control, evolve


def compute_derivatives(time, state, force):
    """Return the state's time derivative by solving the mass matrix of the cart and both poles."""
    masses, half_lengths = np.array([0.1, 0.01]), np.array([0.5, 0.05])
    angles, omegas = state[2::2], state[3::2]
    inertia = np.diag([1 + masses.sum(), *(4 / 3 * masses * half_lengths**2)])
    inertia[0, 1:] = inertia[1:, 0] = masses * half_lengths * np.cos(angles)
    force += -5e-4 * np.sign(state[1]) + masses * half_lengths * omegas**2 @ np.sin(angles)
    torques = 9.8 * masses * half_lengths * np.sin(angles) - 2e-6 * omegas
    return np.column_stack([state[1::2], np.linalg.solve(inertia, [force, *torques])]).ravel()


@pytest.mark.parametrize(("action", "force"), [(3.0, 3.0), (-0.001, -10 / 256)])
def test_double_pole_step_matches_integrated_lagrange_equations(action, force):
    state = np.array([0.3, 1.0, 0.2, -0.5, -0.1, 2.0])
    expected = solve_ivp(compute_derivatives, (0, 0.02), state, args=(force,), rtol=1e-10).y[:, -1]
    control.double_pole().step(state, np.float32([action]), np.random.default_rng(0))
    np.testing.assert_allclose(state, expected, atol=1e-5)


@pytest.mark.parametrize("velocities", [True, False])
def test_double_pole_is_solved_within_700_evaluations(velocities):
    poles = control.double_pole(velocities, max_steps=2000)
    toolbox = control.toolbox(poles, recurrent=not velocities, random_state=0)
    policy = toolbox.decode(evolve(toolbox, target=2000, max_evaluations=700).best)
    rng = np.random.default_rng(0)
    state = np.array(poles.start(rng))
    assert not any(poles.step(state, policy(state[poles.observed]), rng)[1] for _ in range(2000))


def test_noisy_step_function_is_learned_identically_for_any_thread_count():
    def step(state, action, rng):
        state[0] += 0.2 * (action[0] - 1) + 0.02 * rng.normal()
        return -abs(state[0]), False

    environment = control.CompiledEnvironment(
        lambda rng: [rng.normal()], step, actions=3, max_steps=20
    )
    runs = [
        evolve(control.toolbox(environment, random_state=0), generations=10, n_jobs=n_jobs)
        for n_jobs in (1, 2)
    ]
    assert runs[0].best == runs[1].best
    assert runs[0].best.fitness.values[0] > -5  # The zero action scores -16.


def test_out_of_range_index_in_step_raises():
    environment = control.CompiledEnvironment(
        lambda rng: [0.0], lambda state, action, rng: (action[1], True), actions=2, max_steps=1
    )
    with pytest.raises(IndexError):
        environment.step(np.zeros(1), np.zeros(1), 0)
