"""A model's out-of-fold metrics, and the `Assessment` that contains them."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from deap_nn.migrations.legacy_corrections import LegacyIntervals
from deap_nn.model.importance import Importances
from deap_nn.model.intervals import IntervalModel
from deap_nn.networks import Targets
from deap_nn.networks.targets import compute_weighted_moments
from deap_nn.structure import Pool


@dataclass(frozen=True, eq=False)
class Assessment:
    """The out-of-fold results of a model that was selected by cross-validation.

    Attributes
    ----------
    pool : Pool
        The validated networks, with their errors. Its `outputs` are empty after loading.
    errors : ndarray
        The RMSE of each numeric output, or a classifier's error rate.
    metrics : dict
        For regression "r2", and "d2", the fractional reduction of the best constant's loss. For
        classification "accuracy", "log_loss" and "roc_auc". If a column identifies subjects, also
        "rmse_unseen_labels" or "accuracy_unseen_labels". A model of format 1 has only the first.
    importances : Importances
    uncertainty : IntervalModel, optional
        Gives the intervals of a regressor.
    predictions : ndarray of shape (rows, outputs), optional
        For each row given to `fit`; NaN if it was in no validation fold. Not saved.
    fitted_rows : ndarray of bool, optional
        Which of those rows `pool.outputs` contains. Not saved.
    """

    pool: Pool
    errors: np.ndarray
    metrics: dict[str, float]
    importances: Importances
    uncertainty: IntervalModel | LegacyIntervals | None = None
    predictions: np.ndarray | None = None
    fitted_rows: np.ndarray | None = None

    @property
    def score(self) -> float:
        """The out-of-fold estimate of the estimator's `score`: R², or accuracy."""
        return next(iter(self.metrics.values()))


def compute_regression_metrics(
    scores: np.ndarray, predictions: np.ndarray, targets: Targets
) -> tuple[np.ndarray, dict[str, float]]:
    """Return an `Assessment`'s `errors` and `metrics` for regression."""
    weights = targets.weights + 1e-300 * ~targets.weights.any(axis=0)
    deviation = compute_weighted_moments(targets.values, weights)[1]
    squares = ((predictions - targets.values) / deviation) ** 2
    unexplained = np.average(squares, axis=0, weights=weights)
    constant = np.broadcast_to(targets.center, scores.shape)
    constant = constant + targets.spread * targets.best_offsets(
        lambda offsets: constant + targets.spread * offsets
    )
    loss, constant_loss = (float(targets.row_losses(values).sum()) for values in (scores, constant))
    metrics = {"r2": float(1 - unexplained.mean()), "d2": 1 - loss / max(constant_loss, 1e-300)}
    return deviation * np.sqrt(unexplained), metrics


def compute_classification_metrics(
    scores: np.ndarray, probabilities: np.ndarray, targets: Targets
) -> tuple[np.ndarray, dict[str, float]]:
    """Return an `Assessment`'s `errors` and `metrics`. The AUC is one-versus-rest."""
    weights = targets.weights[:, 0]
    accuracy = float(
        np.average(scores.argmax(axis=1) == targets.values.argmax(axis=1), weights=weights)
    )
    aucs = [
        roc_auc_score(is_class, class_probabilities, sample_weight=weights)
        for is_class, class_probabilities in zip(targets.values.T, probabilities.T, strict=True)
        if np.ptp(is_class)
    ]
    mean_auc = float(np.mean(aucs)) if aucs else np.nan
    return np.array([1 - accuracy]), {
        "accuracy": accuracy,
        "log_loss": targets.error(scores),
        "roc_auc": mean_auc,
    }
