"""Any scikit-learn estimator as the combiner of a pool."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from deap_nn.networks import Loss, Targets
from deap_nn.networks.links import apply_link, invert_link


def _compute_row_weights(targets: Targets) -> np.ndarray | None:
    weights = (targets.weights / targets.weights.max(axis=0, initial=1e-300)).max(axis=1)
    return weights / weights.mean() if np.ptp(weights) else None


def check_sample_weight_support(combiner: Any, targets: Targets) -> None:
    if _compute_row_weights(targets) is not None and not has_fit_parameter(
        combiner, "sample_weight"
    ):
        raise ValueError(
            f"combiner must take sample_weight, since rows are weighted; got {combiner!r}."
        )


@dataclass(frozen=True)
class SklearnCombiner:
    """A fitted estimator of another library, as a model's combiner."""

    estimator: Any
    members: tuple[int, ...]
    loss: Loss
    offsets: np.ndarray | float = 0.0
    """Added to regression scores, since `estimator` was not fitted under `loss`."""

    def scores(self, member_scores: np.ndarray) -> np.ndarray:
        if self.loss.numeric:
            columns = apply_link(member_scores, self.loss.link).reshape(len(member_scores), -1)
            predictions = np.reshape(self.estimator.predict(columns), (len(member_scores), -1))
            return invert_link(predictions, self.loss.link) + self.offsets
        columns, probabilities = (
            member_scores.reshape(len(member_scores), -1),
            np.zeros((len(member_scores), member_scores.shape[2])),
        )
        probabilities[:, self.estimator.classes_] = self.estimator.predict_proba(columns)
        return np.log(probabilities + 1e-15)


def fit_sklearn_combiner(
    combiner: Any,
    outputs: np.ndarray,
    targets: Targets,
    held_out: list[np.ndarray],
    rng: np.random.Generator,
) -> tuple[SklearnCombiner, np.ndarray]:
    """Fit `combiner` in place to (rows, networks, outputs), and also return out-of-fold scores.

    In-sample scores of a flexible combiner would be optimistic. `held_out` has the validation mask
    of each of the pool's folds, which keep groups and duplicate rows together.
    """
    unseeded = [
        name
        for name, value in combiner.get_params().items()
        if name.endswith("random_state") and value is None
    ]
    combiner.set_params(**dict.fromkeys(unseeded, int(rng.integers(2**31))))
    if len(held_out) == 1:
        first_half = np.arange(len(outputs)) < len(outputs) / 2
        held_out = [first_half, ~first_half]
    scores = np.empty_like(targets.values)
    for mask in held_out:
        fold_combiner = _fit_estimator(clone(combiner), outputs[~mask], targets.take(~mask))
        scores[mask] = fold_combiner.scores(outputs[mask])
    fitted = _fit_estimator(combiner, outputs, targets)
    if targets.loss.predicts_mean:
        return fitted, scores
    offsets = targets.spread * targets.best_offsets(lambda shift: scores + targets.spread * shift)
    return replace(fitted, offsets=offsets), scores + offsets


def _fit_estimator(estimator: Any, outputs: np.ndarray, targets: Targets) -> SklearnCombiner:
    if targets.loss.exclusive:
        y = targets.values.argmax(axis=1)
    else:
        outputs = apply_link(outputs, targets.link)
        # Impute missing targets with the pool's mean prediction.
        y = np.where(targets.weights > 0, targets.values, outputs.mean(axis=1))
        y = y[:, 0] if targets.n_outputs == 1 else y
    weights = _compute_row_weights(targets)
    fit_params = {} if weights is None else {"sample_weight": weights}
    estimator.fit(outputs.reshape(len(outputs), -1), y, **fit_params)
    return SklearnCombiner(estimator, tuple(range(outputs.shape[1])), targets.loss)


def encode_class_weight(combiner: Any, classes: np.ndarray) -> None:
    """Translate the labels in the combiner's `class_weight` to the codes that it is fitted on."""
    codes = {label: code for code, label in enumerate(classes.tolist())}
    for name, value in combiner.get_params().items():
        if name.endswith("class_weight") and isinstance(value, dict):
            if unknown := value.keys() - codes.keys():
                raise ValueError(f"The combiner's class_weight names no class of y: {unknown}.")
            combiner.set_params(**{name: {codes[label]: weight for label, weight in value.items()}})
