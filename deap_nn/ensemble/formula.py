"""A formula over the outputs of a pool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.networks.kernels.losses import MAX_LOG_SCORE
from deap_nn.networks.links import NUMERIC_LINKS, Link, apply_link
from deap_nn.networks.targets import Targets
from deap_nn.support.checks import as_floats, check_finite
from deap_nn.support.rich_output import render_rich_output
from deap_nn.trees.functions import MAX_MAGNITUDE
from deap_nn.trees.printing import format_sum, format_tree
from deap_nn.trees.programs import Token, UserFunction, compute_affine_weights, run_tokens

# The limits of a formula lie this far beyond the targets, in multiples of their range; under the
# log link, in units of the score.
_LIMIT_MARGIN = 2.0
_MAX_CLASS_SCORE = 500.0
LINK_PATTERNS = {"identity": "{}", "log": "exp({})", "softmax": "softmax({})"}


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """`center + spread * clip(tree((n - center) / spread), low, high)`, for each output.

    The tree works on standardized scores, so its constants and functions suit any target.

    Attributes
    ----------
    tokens : tuple
        The tree in prefix order: function names (str), network indices (int), constants (float).
    names : tuple of str
        The name of every network of the pool, including unused ones.
    center, spread : ndarray of shape (outputs,)
    limits : (float, float)
        The standardized `low` and `high`. They are infinite for a blend, which is not clipped.
    link : {"identity", "log", "softmax"}
    flat : bool
        Whether predictions are a vector.
    votes : bool
        Whether the tree reads 1 for each network's most probable class and 0 for the others.
    own : mapping
        The user-defined functions that the tree calls, by name.
    error : float
        `Targets.error` on the training rows.
    member_ranges : ndarray of shape (networks, 2), or None
        Each network's lowest and highest standardized score on the training rows. A member's
        excess is the signed distance of its score from that range. For each row, `low` moves by
        the smallest excess and `high` by the largest, so the limits follow members that
        extrapolate. With None, the limits are fixed.
    """

    tokens: tuple[Token, ...]
    names: tuple[str, ...]
    center: np.ndarray
    spread: np.ndarray
    limits: tuple[float, float]
    link: Link = "identity"
    flat: bool = True
    votes: bool = False
    own: Mapping[str, UserFunction] = field(default_factory=dict)
    error: float = float("nan")
    member_ranges: np.ndarray | None = None

    @classmethod
    def for_targets(cls, targets: Targets, n_networks: int) -> Self:
        """Return the formula `n0`, with the `center`, `spread` and `limits` that suit `targets`."""
        low, high, values = -_MAX_CLASS_SCORE, _MAX_CLASS_SCORE, targets.standard_values
        if targets.loss.multiplicative:
            low, high = -float(MAX_LOG_SCORE), np.log(values.max()) + _LIMIT_MARGIN
        elif targets.loss.additive:
            margin = _LIMIT_MARGIN * np.ptp(values)
            low, high = values.min() - margin, values.max() + margin
        names, limits = tuple(f"n{i}" for i in range(n_networks)), (float(low), float(high))
        return cls((0,), names, targets.center, targets.spread, limits, targets.link, targets.flat)

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.tokens)

    @cached_property
    def members(self) -> tuple[int, ...]:
        """The indices of the networks that the formula uses."""
        return tuple(sorted({token for token in self.tokens if isinstance(token, int)}))

    def __str__(self) -> str:
        """Return one line: a blend in terms of raw scores, any other tree in standardized ones."""
        if (terms := self.blend_terms()) is not None:
            text = format_sum(terms, 4 + self.extra_digits)
        elif self.link not in NUMERIC_LINKS:
            text = format_tree(self.tokens, self.names, self.own)
        else:
            text = format_tree(self.tokens, [f"z({name})" for name in self.names], self.own)
            center, spread = self.unit_texts()
            text = f"{center} + {spread} * ({text})"
        text = LINK_PATTERNS[self.link].format(text)
        if terms is None and self.link in NUMERIC_LINKS:
            text += ", where z(n) = (n - {}) / {}".format(*self.unit_texts())
        text += ", where n is 1 for the class that it votes for" if self.votes else ""
        return text.replace("+ -", "- ").replace("- -", "+ ")

    @property
    def extra_digits(self) -> int:
        """The additional significant digits that print needs if `center` exceeds `spread`."""
        return min(int(np.log10(max(np.abs(self.center / self.spread).max(), 1))), 11)

    def unit_texts(self) -> tuple[str, str]:
        """Return `center` and `spread` as text: numbers, or "mean" and "sd" for several outputs."""
        if len(self.center) > 1:
            return "mean", "sd"
        return f"{self.center[0]:.{6 + self.extra_digits}g}", f"{self.spread[0]:.6g}"

    def blend_weights(self) -> np.ndarray | None:
        """Return each network's weight followed by the intercept, or None unless it is a blend."""
        return compute_affine_weights(self.tokens, len(self.names), self.own)

    def blend_terms(self) -> list[tuple[float, str | None]] | None:
        """Return a blend of raw scores as (weight, name) pairs. The intercept's name is None."""
        weights, is_multioutput = self.blend_weights(), len(self.center) > 1
        is_numeric = self.link in NUMERIC_LINKS
        if weights is None or (is_multioutput and is_numeric and weights[-1]):
            return None
        members = sorted(np.flatnonzero(weights[:-1]), key=lambda i: -abs(weights[i]))
        terms: list[tuple[float, str | None]] = [(weights[i], self.names[i]) for i in members]
        center_weight = 1 - weights[:-1].sum()
        center_weight = 0.0 if abs(center_weight) < 1e-9 else center_weight
        intercept = self.center[0] * center_weight + self.spread[0] * weights[-1]
        constant_term = (center_weight, "mean") if is_multioutput else (intercept, None)
        return [*terms, constant_term] if is_numeric and constant_term[0] else terms

    def __repr__(self) -> str:
        return f"Formula({' '.join(str(self).split())})"

    def _repr_latex_(self) -> str | None:
        return render_rich_output(self)

    def __call__(self, *columns: ArrayLike) -> np.ndarray:
        """Predict from one argument per network, as a function from `gp.compile` does."""
        arrays = np.broadcast_arrays(*columns)
        if arrays[0].ndim == 0:
            return self.predict([arrays])[0]
        return self.predict(np.stack(arrays, axis=1))

    @np.errstate(under="ignore")
    def predict(self, outputs: ArrayLike) -> np.ndarray:
        """Return predictions or probabilities from the (rows, networks[, outputs]) of the pool."""
        scores = check_pool_outputs(outputs)
        if scores.shape[1:] != (len(self.names), len(self.center)):
            raise ValueError(
                f"outputs must have {len(self.names)} networks of {len(self.center)} output(s) "
                f"each; got shape {np.shape(outputs)}."
            )
        predictions = apply_link(self.scores(scores[:, self.members]), self.link)
        return predictions[:, 0] if self.flat else predictions

    @np.errstate(under="ignore", over="ignore")
    def scores(self, used: np.ndarray) -> np.ndarray:
        """Return the (rows, outputs) before the link, from scores of (rows, members, outputs)."""
        inputs = self.standardise(used) if self.members else used
        inputs_by_member = {member: inputs[:, i] for i, member in enumerate(self.members)}
        return self.scores_of(self.tree_values(inputs), inputs_by_member)

    def tree_values(self, units: np.ndarray) -> np.ndarray:
        """Return the tree's unclipped (rows, outputs), from the members' standardized scores."""
        columns = {member: i for i, member in enumerate(self.members)}
        tokens = [columns[token] if isinstance(token, int) else token for token in self.tokens]
        inputs = units if columns else np.zeros((len(units), 1, len(self.center)))
        return run_tokens(tokens, self.own, inputs)

    def scores_of(self, values: Any, inputs_by_member: Mapping[int, Any] | None = None) -> Any:
        """Clip and rescale the tree's (rows, outputs) `values`.

        `inputs_by_member` maps each member's index to its standardized (rows, outputs) scores.
        """
        low, high = self.limits
        if inputs_by_member and (ranges := self.member_ranges) is not None:
            excesses = [x - np.clip(x, *ranges[member]) for member, x in inputs_by_member.items()]
            low = low + reduce_pairwise(np.minimum, excesses)
            high = high + reduce_pairwise(np.maximum, excesses)
        return self.center + self.spread * np.clip(values, low, high)

    def standardise(self, cells: Any) -> Any:
        """Return the tree's inputs for raw scores, whose last axis is the outputs."""
        if self.votes:
            votes = np.argmax(cells, axis=-1, keepdims=True)
            return np.where(votes == np.arange(cells.shape[-1]), 1.0, 0.0)
        return np.clip((cells - self.center) / self.spread, -MAX_MAGNITUDE, MAX_MAGNITUDE)


def check_pool_outputs(outputs: ArrayLike) -> np.ndarray:
    """Validate `outputs`, and return it with shape (rows, networks, outputs)."""
    scores = as_floats("outputs", outputs)
    if scores.ndim not in (2, 3) or not scores.size:
        raise ValueError(
            "outputs must have a non-empty shape (rows, networks) or (rows, networks, outputs); "
            f"got {scores.shape}."
        )
    check_finite("outputs", scores)
    return scores.reshape(*scores.shape[:2], -1)


def build_blend_tokens(weights: np.ndarray, intercept: float = 0.0) -> tuple[Token, ...]:
    """Return the tokens of a weighted sum. Networks whose weight is 0 are omitted."""

    def add_terms(terms: Sequence[tuple[Token, ...]]) -> tuple[Token, ...]:
        return reduce_pairwise(lambda left, right: ("add", *left, *right), terms)

    members = np.flatnonzero(weights).tolist()
    terms: list[tuple[Token, ...]]
    if len(members) > 1 and np.ptp(weights[members]) == 0:
        terms = [("mul", float(weights[members[0]]), *add_terms([(i,) for i in members]))]
    else:
        terms = [(i,) if weights[i] == 1 else ("mul", float(weights[i]), i) for i in members]
    return add_terms([*terms, (float(intercept),)] if intercept or not terms else terms)


def reduce_pairwise(function: Callable[[Any, Any], Any], terms: Sequence[Any]) -> Any:
    """Reduce `terms` as a balanced binary tree, whose depth stays within a parser's limit."""
    if not (half := len(terms) // 2):
        return terms[0]
    left, right = reduce_pairwise(function, terms[:half]), reduce_pairwise(function, terms[half:])
    return function(left, right)
