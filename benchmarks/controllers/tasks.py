"""The tasks, and the monitor that stops a method once its policy meets the threshold."""

import time
from dataclasses import dataclass

import gymnasium
import numpy as np

TEST_SEEDS = range(2**31, 2**31 + 100)  # No method draws a seed this large.


@dataclass(frozen=True)
class Task:
    name: str
    gymnasium_id: str
    threshold: float
    max_step_count: int
    """The number of environment steps after which a run counts as unsolved."""
    run_count: int = 3
    hides_velocities: bool = False

    def make_environment(self):
        env = gymnasium.make(self.gymnasium_id)
        if not self.hides_velocities:
            return env
        space = env.observation_space
        positions = gymnasium.spaces.Box(space.low[::2], space.high[::2])
        return gymnasium.wrappers.TransformObservation(
            env, lambda observation: observation[::2], positions
        )


TASKS = [
    Task(
        "CartPole, no velocities", "CartPole-v1", 475, 300_000, run_count=8, hides_velocities=True
    ),
    Task("Acrobot", "Acrobot-v1", -100, 150_000, run_count=8),
    Task("MountainCar", "MountainCar-v0", -110, 400_000),
    Task("Pendulum", "Pendulum-v1", -200, 400_000),
    Task("LunarLander", "LunarLander-v3", 200, 600_000),
]


def run_episode(env, policy, seed):
    """Return an episode's total reward and its length."""
    policy.reset()
    observation, total, step_count, is_finished = env.reset(seed=seed)[0], 0.0, 0, False
    while not is_finished:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        total, step_count, is_finished = total + reward, step_count + 1, terminated or truncated
    return total, step_count


class RunMonitor:
    """Measures a method's CPU time, and tests its policies outside that time."""

    def __init__(self, task):
        self.task, self.env = task, task.make_environment()
        self.step_count = self.next_test_step = 0
        self.solved, self.seconds = False, 0.0
        self.resume_time = time.process_time()

    def should_stop(self, get_policies):
        """Return whether the run should end. `get_policies()` returns the best policies."""
        self.seconds += time.process_time() - self.resume_time
        is_exhausted = self.step_count >= self.task.max_step_count
        if is_exhausted or self.step_count >= self.next_test_step:
            self.next_test_step = 1.2 * self.step_count
            self.solved = any(map(self._meets_threshold, get_policies()))
        self.resume_time = time.process_time()
        return self.solved or is_exhausted

    def _meets_threshold(self, policy):
        rewards = []
        for seed in TEST_SEEDS:
            rewards.append(run_episode(self.env, policy, seed)[0])
            # Reject early if the mean is more than two standard errors below the threshold.
            upper_bound = np.mean(rewards) + 2 * np.std(rewards) / np.sqrt(len(rewards))
            if len(rewards) >= 5 and upper_bound < self.task.threshold:
                return False
        return np.mean(rewards) >= self.task.threshold
