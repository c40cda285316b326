"""The paired significance test and greedy ensemble selection."""

from itertools import islice

import numpy as np
import pytest

from deap_nn.data.selection import is_significantly_better, select_greedily

# The mean of two copies of the first row and one of the second is 0.
SCORES = np.array([[1.0], [-2.0], [9.0]])


def compute_absolute_error(scores):
    return float(np.abs(scores).mean())


def test_significance_depends_on_standard_error_of_paired_differences(rng):
    # The gains have a mean of 0.25 and a standard error of 0.1.
    losses, gains = 100 * rng.random(100), np.tile([1.25, -0.75], 50)
    assert is_significantly_better(losses, losses + gains, 2.4)
    assert not is_significantly_better(losses, losses + gains, 2.6)
    assert not is_significantly_better(losses + gains, losses, 0)
    assert not is_significantly_better(losses, losses, 0)


def test_rows_of_one_group_count_as_one_observation():
    groups = np.arange(100) // 25
    gains = np.array([1.5, -0.5, 1.5, -0.5])[groups]
    assert is_significantly_better(np.zeros(100), gains, 2)
    assert not is_significantly_better(np.zeros(100), gains, 2, groups)


def test_greedy_selection_yields_index_and_error_of_running_mean():
    steps = islice(select_greedily(SCORES, compute_absolute_error), 3)
    assert list(steps) == [(0, 1.0), (1, 0.5), (0, 0.0)]


def test_greedy_selection_continues_from_initial_indices():
    assert next(select_greedily(SCORES, compute_absolute_error, [2])) == (1, 3.5)


@pytest.mark.parametrize("min_distinct_count", [3, 99])
def test_greedy_selection_repeats_no_index_before_min_distinct_count(min_distinct_count):
    steps = select_greedily(SCORES, compute_absolute_error, (), min_distinct_count)
    assert [index for index, _ in islice(steps, 4)] == [0, 1, 2, 1]
