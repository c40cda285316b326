"""The paired test and the greedy forward selection by which models are compared."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

import numpy as np


def is_significantly_better(
    losses: np.ndarray,
    baseline_losses: np.ndarray,
    standard_errors: float,
    groups: np.ndarray | None = None,
) -> bool:
    """Return whether the mean of `baseline_losses - losses` exceeds `standard_errors` of that mean.

    Both arrays have one loss per row. Rows with equal `groups` indices count as one observation.
    """
    gains = baseline_losses - losses
    gains = gains if groups is None else np.bincount(groups, gains)
    return bool(gains.mean() * np.sqrt(len(gains)) > standard_errors * gains.std())


def select_greedily(
    scores: Sequence[np.ndarray] | np.ndarray,
    compute_error: Callable[[np.ndarray], float],
    initial_indices: Sequence[int] = (),
    min_distinct_count: int = 0,
) -> Iterator[tuple[int, float]]:
    """Endlessly yield the index that best joins the mean of the selected `scores`, and the error.

    This is ensemble selection (Caruana and others, 2004). An index can be selected again once
    `min_distinct_count` distinct indices, or all of them, are selected.
    """
    selected = set(initial_indices)
    total = sum((scores[index] for index in initial_indices), np.zeros_like(scores[0]))
    for size in count(len(initial_indices) + 1):
        allows_repeats = len(selected) >= min(min_distinct_count, len(scores))
        errors = {
            index: compute_error((total + candidate) / size)
            for index, candidate in enumerate(scores)
            if allows_repeats or index not in selected
        }
        best_index = min(errors, key=errors.__getitem__)
        selected.add(best_index)
        total = total + scores[best_index]
        yield best_index, errors[best_index]
