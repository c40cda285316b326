"""Controllers: Gymnasium tasks against pycma and neat-python, and double pole balancing."""

import argparse
import time
import timeit
from contextlib import suppress
from functools import partial

import numpy as np
from controllers.baselines import run_neat, run_pycma
from controllers.tasks import TASKS, TEST_SEEDS, RunMonitor
from measuring import format_duration, print_heading, print_row
from scipy.stats import gmean, sem

from deap_nn import control, evolve
from deap_nn.control.kernels import STEP_COUNT

UNLIMITED = 10**6


def make_toolbox(task, seed):
    return control.toolbox(
        task.make_environment, recurrent=task.hides_velocities, random_state=seed
    )


def run_deap_nn(monitor, seed):
    toolbox = make_toolbox(monitor.task, seed)
    environment = toolbox.evaluate.func.environment
    run_episodes = environment.run_episodes

    def run_and_count_steps(*arguments):
        episodes = run_episodes(*arguments)
        monitor.step_count += int(episodes.statistics[:, STEP_COUNT, 0].sum())
        return episodes

    def check_stop(run):
        if monitor.should_stop(lambda: map(toolbox.decode, [toolbox.finalists()[0], run.best])):
            raise StopIteration  # The monitor has tested the policy, so the final test is skipped.

    environment.run_episodes = run_and_count_steps
    with suppress(StopIteration):
        evolve(toolbox, generations=UNLIMITED, callbacks=check_stop)


METHODS = {
    "deap_nn": run_deap_nn,
    "pycma, linear": partial(run_pycma, hidden=0),
    "pycma, 8 neurons": run_pycma,
    "neat-python": run_neat,
}


def compare_baselines(options):
    title = "CPU seconds (thousands of steps, runs solved)"
    print_heading(title, "Task", *METHODS, "deap_nn over the best baseline")
    ratios = []
    for task in options.tasks:
        entries, seconds = [], []
        for method in METHODS.values():
            monitors = []
            for seed in range(options.seed, options.seed + task.run_count):
                monitors.append(RunMonitor(task))
                method(monitors[-1], seed)
            seconds.append(gmean([monitor.seconds for monitor in monitors]))
            steps = gmean([monitor.step_count for monitor in monitors]) / 1000
            solved = sum(monitor.solved for monitor in monitors)
            entries.append(f"{seconds[-1]:.2f} ({steps:.0f}, {solved}/{len(monitors)})")
        ratios.append(seconds[0] / min(seconds[1:]))
        print_row(task.name, *entries, f"{ratios[-1]:.2f}")
    print_row("Geometric mean", *[""] * len(METHODS), f"{gmean(ratios):.2f}")


def measure_complete_runs(options):
    columns = "Seed", "CPU seconds", "Episodes", "Stopped by", "Reported", "100 other episodes"
    print_heading("Whole runs with a target", "Task", *columns)
    for task in options.tasks:
        for seed in (options.seed, options.seed + 1):
            start_time, toolbox = time.process_time(), make_toolbox(task, seed)
            run = evolve(toolbox, target=task.threshold, max_evaluations=3000)
            seconds = time.process_time() - start_time
            test_rewards = control.play(toolbox.decode(run.best), task.make_environment, TEST_SEEDS)
            reported = f"{run.best.fitness.values[0]:.1f} ± {run.standard_error:.1f}"
            test_result = f"{test_rewards.mean():.1f} ± {sem(test_rewards):.1f}"
            costs = f"{seconds:.1f}", run.evaluations
            print_row(task.name, seed, *costs, run.stop_reason, reported, test_result)


def measure_poles(options):
    print_heading(
        "Double pole balancing", "Velocities", "Solved", "Mean", "Median", "Max", "CPU a run"
    )
    for velocities in (True, False):
        environment, runs = control.double_pole(velocities), []
        evolve(control.toolbox(environment), generations=0)  # Compiles.
        start_time = time.process_time()
        for seed in range(5 if options.quick else 50):
            toolbox = control.toolbox(environment, recurrent=not velocities, random_state=seed)
            runs.append(evolve(toolbox, target=100_000, max_evaluations=20_000))
        seconds = (time.process_time() - start_time) / len(runs)
        counts = [run.evaluations for run in runs]
        solved = f"{sum(run.stop_reason == 'target' for run in runs)}/{len(runs)}"
        summaries = (f"{summary(counts):.0f}" for summary in (np.mean, np.median, max))
        print_row("seen" if velocities else "hidden", solved, *summaries, format_duration(seconds))


def measure_policy_call(options):
    print_heading("One call of a policy", "Task", "Network", "Time")
    for task in options.tasks:
        toolbox = control.toolbox(task.make_environment, recurrent=task.hides_velocities, hidden=8)
        policy, observation = (
            toolbox.decode(toolbox.generate()[0]),
            task.make_environment().reset()[0],
        )
        seconds = min(timeit.repeat(partial(policy, observation), number=1000, repeat=10)) / 1000
        print_row(task.name, policy.network.architecture, format_duration(seconds))


def main():
    sections = {
        "policy_call": measure_policy_call,
        "poles": measure_poles,
        "baselines": compare_baselines,
        "runs": measure_complete_runs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one task, to see that it runs")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--seed", type=int, default=100, help="the first of each task's runs")
    options = parser.parse_args()
    options.tasks = TASKS[:1] if options.quick else TASKS
    evolve(make_toolbox(TASKS[0], 0), generations=0, max_evaluations=20)  # Compiles.
    for name in options.only:
        sections[name](options)


if __name__ == "__main__":
    main()
