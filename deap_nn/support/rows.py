"""Grouping of equal rows and equal labels."""

import numpy as np
from numpy.typing import ArrayLike


def group_equal_rows(matrix: np.ndarray) -> np.ndarray:
    """Return each row's group index, in order of first occurrence. Requires finite float64."""
    hashes = np.zeros(len(matrix), np.uint64)
    multipliers = np.random.default_rng(0).integers(2**63, size=matrix.shape[1], dtype=np.uint64)
    # Compute a 64-bit hash per row, in chunks. Adding zero turns -0.0 into 0.0.
    for rows in np.array_split(np.arange(len(matrix)), 1 + matrix.size // 2**20):
        bits = (matrix[rows] + 0.0).view(np.uint64)
        bits = (bits ^ (bits >> np.uint64(32))) * (multipliers | np.uint64(1))
        hashes[rows] = (bits ^ (bits >> np.uint64(29))).sum(axis=1)
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]


def encode_groups(groups: ArrayLike) -> np.ndarray:
    """Return the index of each label among the distinct `groups`, which may have any types."""
    labels = np.asarray(groups)
    sortable = labels.astype(str) if labels.dtype.hasobject else labels
    return np.unique(sortable, return_inverse=True)[1]


def find_first_occurrences(*matrices: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the first occurrences of rows in `np.hstack(matrices)`."""
    return np.unique(group_equal_rows(np.hstack(matrices)), return_index=True)[1]
