"""A fitted model's diagnostics: out-of-fold metrics, importances and prediction intervals."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from deap_nn.data.folds import Fold
from deap_nn.estimators.training_data import TrainingData
from deap_nn.model import Assessment, Model
from deap_nn.model.distance import CONSTANT_COLUMN_VARIANCE, TrainingRegion
from deap_nn.model.importance import compute_importances
from deap_nn.model.intervals import ErrorDistribution, IntervalModel, Rows, compute_disagreement
from deap_nn.model.metrics import compute_classification_metrics, compute_regression_metrics
from deap_nn.networks import Features, Targets
from deap_nn.networks.links import apply_link
from deap_nn.structure import Pool
from deap_nn.support.paths import PACKAGE_PREFIXES

_MAX_CALIBRATION_ROWS = 10_000
_MAX_UNSEEN_LABEL_ROWS = 3000
_MAX_UNSEEN_LABEL_COLUMNS = 4
# With fewer labels, their errors are too small a sample of the errors for unseen labels.
_MIN_SAMPLED_LABELS = 5
# The error for unseen labels differs materially if it is this many times the out-of-fold error.
_MATERIAL_ERROR_RATIO = 1.25
# A column may identify subjects if it has this many labels, which excludes weekdays and months.
_MIN_SUBJECTS = 15


class _UnseenLabels(NamedTuple):
    """A sample of rows whose label in `column` is replaced by an unseen one, and their scores."""

    column: int
    label_count: int
    rows: np.ndarray
    X: np.ndarray
    scores: np.ndarray


def select_out_of_fold(pool: Pool, targets: Targets) -> tuple[np.ndarray, np.ndarray, Targets]:
    """Return the validated rows, their (rows, networks, outputs) scores and their targets."""
    outputs = pool.outputs.reshape(len(targets), len(pool), -1)
    rows = np.flatnonzero(~np.isnan(outputs[:, 0, 0]))
    return rows, outputs if len(rows) == len(outputs) else outputs[rows], targets.take(rows)


def add_assessment(
    model: Model, data: TrainingData, pool: Pool, scores: np.ndarray, rng: np.random.Generator
) -> Model:
    """Return `model` with the `Assessment` that follows from its out-of-fold `scores`."""
    features = data.features
    rows, outputs, targets = select_out_of_fold(pool, data.targets)
    predictions = _predict_from_scores(model, scores)
    compute_metrics = (
        compute_regression_metrics if targets.loss.numeric else compute_classification_metrics
    )
    errors, metrics = compute_metrics(scores, predictions, targets)

    unit = targets.deviations if targets.loss.numeric else np.ones(1)
    strengths = _estimate_feature_strengths(model)
    importances = compute_importances(
        lambda X: model.predict_features(X) / unit,
        features,
        strengths,
        sum(network.row_work for network in model.used),
        rng,
    )

    labels = _index_labels(features)
    grouped = [j for j in labels if _is_split_by_label(labels[j], data.folds)]
    eligible = [j for j in labels if importances[j] > 0 and labels[j].max() >= _MIN_SAMPLED_LABELS]
    unseen_cases = []
    for column in sorted(eligible, key=lambda j: -importances[j])[:_MAX_UNSEEN_LABEL_COLUMNS]:
        sample = _sample_rows(len(rows), _MAX_UNSEEN_LABEL_ROWS, rng)
        X = _replace_labels(features, rows[sample], column, labels[column])
        case = _UnseenLabels(column, int(labels[column].max()), sample, X, model.combined_scores(X))
        known_error, unseen_error = map(targets.take(sample).error, (scores[sample], case.scores))
        if column in grouped or unseen_error > _MATERIAL_ERROR_RATIO * known_error:
            unseen_cases.append(case)
    ungrouped_cases = [case for case in unseen_cases if case.column not in grouped]
    metrics |= _report_subjects(model, ungrouped_cases, scores, targets)

    intervals = None
    if targets.loss.numeric:
        disagreement = compute_disagreement(pool, outputs, unit)
        sample = _sample_rows(len(rows), _MAX_CALIBRATION_ROWS, rng)
        known = Rows(features.X[rows[sample]], predictions[sample], disagreement[sample])
        for column in grouped:
            # New rows have other labels. The untrained weights of the validation rows' labels also
            # inflate the disagreement. So neither may explain the noise.
            known.features[:, features.sources == column] = 0
            known.disagreement[:] = 0
        groups = np.arange(len(features)) if data.groups is None else data.groups
        distributions = _fit_distributions(
            known, features, targets.take(sample), groups[rows[sample]]
        )
        unseen_distributions = {
            case.column: _fit_distributions(
                Rows(case.X, _predict_from_scores(model, case.scores), 0 * case.scores),
                features,
                targets.take(case.rows),
                labels[case.column][rows[case.rows]],
            )
            for case in unseen_cases
        }
        predict = _standardize_predictions(model, distributions)
        intervals = IntervalModel(
            distributions,
            unseen_distributions,
            _compute_unknown_variances(np.array(importances), labels, grouped),
            TrainingRegion.fit(predict, features, strengths, groups, rng),
            unit,
        )

    all_predictions = np.full((len(data.row_mask), targets.n_outputs), np.nan)
    all_predictions[np.flatnonzero(data.row_mask)[rows]] = predictions
    assessment = Assessment(
        pool, errors, metrics, importances, intervals, all_predictions, data.row_mask
    )
    return replace(model, assessment=assessment)


def _predict_from_scores(model: Model, scores: np.ndarray) -> np.ndarray:
    return model.clip_to_bounds(apply_link(scores, model.loss.link))


def _sample_rows(row_count: int, max_count: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(row_count)[:max_count])


def _estimate_feature_strengths(model: Model) -> np.ndarray:
    """Return a cheap estimate of each feature's importance, which is 0 if no network reads it."""
    totals = np.zeros(len(model.encoder.features))
    for network in model.used:
        strengths = network.inputs.raw_totals(network.feature_strengths())
        totals += strengths / (strengths.sum() or 1.0)
    return totals


def _fit_distributions(
    rows: Rows, features: Features, targets: Targets, groups: np.ndarray
) -> tuple[ErrorDistribution, ...]:
    return tuple(
        ErrorDistribution.fit(rows, features, targets, output, groups)
        for output in range(targets.n_outputs)
    )


def _standardize_predictions(
    model: Model, distributions: tuple[ErrorDistribution, ...]
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that predicts in target standard deviations on each error scale."""

    def predict(X: np.ndarray) -> np.ndarray:
        pairs = zip(distributions, model.predict_features(X).T, strict=True)
        return np.column_stack(
            [
                errors.scale.transform_predictions(p) / (errors.target_std or 1)
                for errors, p in pairs
            ]
        )

    return predict


def _compute_unknown_variances(
    importances: np.ndarray, labels: dict[int, np.ndarray], grouped: list[int]
) -> np.ndarray:
    """Return `IntervalModel.unknown_variances`: each column's fraction of the variance."""
    variances = importances.copy()
    for column, indices in labels.items():
        if not np.ptp(indices):
            variances[column] = CONSTANT_COLUMN_VARIANCE
        else:
            # The variance of a new draw about the mean of `count` draws, over their own variance.
            count = np.count_nonzero(np.bincount(indices))
            variances[column] *= (count + 1) / (count - 1)
    # The out-of-fold errors of the grouped columns are already those for unseen labels.
    variances[grouped] = 0
    return variances


def _index_labels(features: Features) -> dict[int, np.ndarray]:
    """Return, for each label column, each row's label index from 1, or 0 for an unseen label."""
    labels = {}
    for source in np.unique(features.sources[np.isin(features.roles, ["label", "code"])]).tolist():
        columns = np.flatnonzero(features.sources == source)
        indices = features.X[:, columns] @ np.arange(1.0, len(columns) + 1)
        labels[source] = indices.astype(np.intp) + (features.roles[columns[0]] == "code")
    return labels


def _is_split_by_label(labels: np.ndarray, folds: list[Fold]) -> bool:
    """Return whether most validation rows have a label that their fold was not trained on."""
    is_seen = np.concatenate([np.isin(labels[test], labels[train]) for train, test in folds])
    return bool(is_seen.mean() < 0.5)


def _replace_labels(
    features: Features, rows: np.ndarray, column: int, labels: np.ndarray
) -> np.ndarray:
    """Return `rows` of the features as if they had an unseen label in `column`.

    A numeric attribute of a subject, such as a birth weight, identifies it as its label does. Such
    attributes are replaced by those of a similar subject.
    """
    X, labels = features.X[rows], labels[rows]
    is_label = features.sources == column
    X[:, is_label] = np.where(features.roles[is_label] == "code", -1.0, 0.0)
    known = np.flatnonzero(labels)
    _, first_rows, subjects = np.unique(labels[known], return_index=True, return_inverse=True)
    values = X[known[first_rows]]
    is_attribute = (values[subjects] == X[known]).all(axis=0) & (features.roles == "number")
    attributes = [
        j
        for j in np.flatnonzero(is_attribute)
        if len(np.unique(values[:, j])) > len(values) / 2 > 1
    ]
    if attributes:
        values = values[:, attributes]
        scaled = values / np.ptp(values, axis=0)
        # With few attributes, the nearest subject is so near that a smooth model confuses the two.
        rank = 1 + max(round(len(values) ** 0.5 / len(attributes)), 1)
        neighbors = KDTree(scaled).query(scaled, k=[rank])[1][:, 0]
        X[np.ix_(known, attributes)] = values[neighbors[subjects]]
    return X


def _report_subjects(
    model: Model, cases: list[_UnseenLabels], scores: np.ndarray, targets: Targets
) -> dict[str, float]:
    """Warn if a column of `cases` may identify subjects, and return the metric for unseen ones."""
    cases = [case for case in cases if case.label_count >= _MIN_SUBJECTS]
    if not cases:
        return {}
    case = max(cases, key=lambda case: targets.take(case.rows).error(case.scores))
    row_count, targets = len(targets), targets.take(case.rows)

    def measure(scores: np.ndarray) -> float:
        predictions = _predict_from_scores(model, scores)
        if targets.loss.numeric:
            return float(compute_regression_metrics(scores, predictions, targets)[0].mean())
        return compute_classification_metrics(scores, predictions, targets)[1]["accuracy"]

    name = "rmse" if targets.loss.numeric else "accuracy"
    known, unseen = measure(scores[case.rows]), measure(case.scores)
    # Many rows per label suggest an ordinary category, whose labels recur in new rows.
    if 2 * case.label_count**2 >= row_count:
        column_name = model.column_names[case.column]
        warnings.warn(
            f"The oof_ estimates are for rows whose label in column {column_name!r} is known: "
            f"the {name} is {known:.3g} for known labels, and about {unseen:.3g} for unseen "
            "ones. If the model is meant for new subjects, pass that column to fit as groups=.",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
    return {f"{name}_unseen_labels": unseen}
