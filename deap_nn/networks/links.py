"""Link functions between scores and predictions, in NumPy operations that exports can trace."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

Link = Literal["identity", "log", "sigmoid", "softmax"]

ignore_underflow = np.errstate(under="ignore")
"""Decorator for code in which rounding to 0 is correct, whatever the caller's `np.seterr`."""

# np.exp overflows slightly above this value.
_MAX_EXPONENT = 700.0


def _apply_identity(scores: Any) -> Any:
    return scores


@ignore_underflow
def _apply_exp(scores: Any) -> Any:
    return np.exp(np.clip(scores, None, _MAX_EXPONENT))


def _apply_sigmoid(scores: Any) -> Any:
    return 1 / (1 + _apply_exp(-scores))


@ignore_underflow
def _apply_softmax(scores: Any) -> Any:
    exponentials = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    return exponentials / np.sum(exponentials, axis=-1, keepdims=True)


LINKS: dict[str, Callable[[Any], Any]] = {
    "identity": _apply_identity,
    "log": _apply_exp,
    "sigmoid": _apply_sigmoid,
    "softmax": _apply_softmax,
}
NUMERIC_LINKS = ("identity", "log")


def apply_link(scores: Any, link: Link) -> Any:
    """Convert `scores`, with outputs along the last axis, to predictions or probabilities."""
    return LINKS[link](scores)


def invert_link(predictions: np.ndarray, link: Link) -> np.ndarray:
    """Return the scores that give `predictions`. Logarithms are clipped to stay finite."""
    if link == "identity":
        return predictions
    logs = np.log(np.maximum(predictions, 1e-300))
    return logs - np.log(np.maximum(1 - predictions, 1e-300)) if link == "sigmoid" else logs
