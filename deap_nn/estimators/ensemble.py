"""A pool of networks (method 2), combined by an evolved formula (method 3)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from deap import base
from sklearn.base import clone

from deap_nn.data.dependence import group_by_dependent_folds
from deap_nn.estimators.combining import (
    BlendClassifier,
    BlendRegressor,
    FormulaClassifier,
    FormulaEstimator,
    FormulaRegressor,
)
from deap_nn.estimators.config import FitConfig, Stage
from deap_nn.estimators.diagnostics import select_out_of_fold
from deap_nn.estimators.pool_estimator import PoolEstimator
from deap_nn.estimators.sklearn_combiner import (
    check_sample_weight_support,
    encode_class_weight,
    fit_sklearn_combiner,
)
from deap_nn.estimators.stages import Combination
from deap_nn.estimators.tasks import Classification, Regression, RegressionWithIntervals
from deap_nn.estimators.training_data import TrainingData
from deap_nn.model import Model
from deap_nn.networks import Loss, Trainer, as_loss
from deap_nn.structure import Pool, Space
from deap_nn.support.checks import check_int
from deap_nn.support.paths import FilePath

_MAX_SEPARATE_OUTPUTS = {"tuned": 6, "paper": 0}


class _EvolvedEnsemble(PoolEstimator):
    _default_generations: ClassVar = {"tuned": 0, "paper": 10}
    _formula_class: type[FormulaEstimator]
    _blend_class: type[FormulaEstimator]
    combiner: Any
    pool_size: int | None

    formula_ = FormulaEstimator.formula_
    front_ = FormulaEstimator.front_

    def _resolve_config(self) -> FitConfig:
        config = super()._resolve_config()
        if isinstance(combiner := self._create_combiner(config), FormulaEstimator):
            combiner._resolve_config()
        # Other combiners cannot weight a network separately for each output.
        is_default = self.combiner is None
        return replace(
            config,
            radial=True,
            pool_size=None if self.pool_size is None else check_int("pool_size", self.pool_size),
            max_separate_outputs=_MAX_SEPARATE_OUTPUTS[self.preset] if is_default else 0,
            has_linear_baseline=config.has_linear_baseline and is_default,
        )

    def _create_combiner(self, config: FitConfig) -> Any:
        common: dict[str, Any] = {"n_jobs": self.n_jobs, "verbose": self.verbose}
        if self.combiner is None:
            # A formula seldom beats the blend of a tuned pool, so its search is short.
            tuned = {"population_size": 50, "generations": config.budget.formula_generations}
            search_size = {"tuned": tuned, "paper": {}}[self.preset]
            return self._formula_class(preset=self.preset, **search_size, **common)
        if isinstance(self.combiner, str):
            return self._blend_class(self.combiner, **common)
        is_classifier = isinstance(self, Classification)
        has_probabilities = hasattr(self.combiner, "predict_proba")
        if not hasattr(self.combiner, "fit") or has_probabilities != is_classifier:
            expected = "a classifier with predict_proba" if is_classifier else "a regressor"
            raise ValueError(
                f"combiner must be None, a blend's name, or {expected}; got {self.combiner!r}."
            )
        return clone(self.combiner)

    def _fit_model(self, data: TrainingData, config: FitConfig, stage: Stage) -> Model:
        self.combiner_ = combiner = self._create_combiner(config)
        check_sample_weight_support(combiner, data.targets)
        if isinstance(combiner, Regression):
            _check_same_loss(as_loss(combiner.loss, combiner.quantile), data.targets.loss)
        model = super()._fit_model(data, config, stage)
        if isinstance(combiner, FormulaEstimator):
            combiner.adopt(replace(model, assessment=None))
        return model

    def _combine(
        self, data: TrainingData, pool: Pool, config: FitConfig, stage: Stage
    ) -> Combination:
        combiner = self.combiner_
        if not isinstance(combiner, FormulaEstimator):
            return _fit_sklearn_combiner(combiner, data, pool, stage)
        if combiner.has_class_weights:
            data, pool = _apply_class_weights(combiner, data, pool)
        rows, outputs, _ = select_out_of_fold(pool, data.targets)
        training_outputs = outputs
        if not config.selects_out_of_fold:
            rows, training_outputs = np.arange(len(data.targets)), pool.predict(data.features.X)
        groups = group_by_dependent_folds(pool.outputs, data.targets, data.folds)
        combiner_data = data if groups is None else replace(data, groups=groups)
        front = combiner.combine_pool(training_outputs, rows, combiner_data, stage)
        model = replace(data.create_model(pool.networks, front[-1]), front=tuple(front))
        return Combination(model, data, pool, front[-1].scores(outputs[:, front[-1].members]))


def _fit_sklearn_combiner(
    combiner: Any, data: TrainingData, pool: Pool, stage: Stage
) -> Combination:
    rows, outputs, targets = select_out_of_fold(pool, data.targets)
    if data.outputs.classes is not None:
        encode_class_weight(combiner, data.outputs.classes)
    masks = [np.isin(rows, validation_indices) for _, validation_indices in data.folds]
    rng = stage.spawn("combiner").create_rng()
    fitted, scores = fit_sklearn_combiner(combiner, outputs, targets, masks, rng)
    return Combination(data.create_model(pool.networks, fitted), data, pool, scores)


def _check_same_loss(combiner_loss: Loss, loss: Loss) -> None:
    is_same = (combiner_loss.name, combiner_loss.quantile) == (loss.name, loss.quantile)
    if not (combiner_loss.quadratic or is_same):
        raise ValueError(
            f"The combiner has loss={combiner_loss.name!r}, but the whole ensemble uses one loss. "
            "Set loss and quantile on the ensemble alone."
        )


def _apply_class_weights(
    combiner: Any, data: TrainingData, pool: Pool
) -> tuple[TrainingData, Pool]:
    """Apply the `class_weight` of `combiner` to the rows, and shift the pool's scores to match."""
    targets, classes = data.targets, data.outputs.classes
    assert classes is not None
    weights = combiner.row_weights(classes[targets.values.argmax(axis=1)], targets.weights[:, 0])
    weighted = replace(targets, weights=np.outer(weights / weights.mean(), np.ones(len(classes))))
    offsets = weighted.base_scores - targets.base_scores
    networks = tuple(network.rescaled(1.0, offsets) for network in pool)
    return replace(data, targets=weighted), Pool(networks, pool.outputs + offsets, pool.errors)


class EvolvedEnsembleRegressor(RegressionWithIntervals, _EvolvedEnsemble):
    """Evolves a pool of networks, and then the formula that joins them.

    It takes a table as it is, with text, missing values and any scale, and one target or several.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "poisson", "gamma", "quantile"} or Loss
    quantile : float, optional
        For `loss="quantile"`: the fraction of targets that should lie below their predictions.
    target_bounds : (low, high), optional
        Known limits of the target, such as `(0, None)`. Predictions and intervals are clipped.
    effort : float
        Scales the cost of a fit: its searches, its training and its pool.
    preset : {"tuned", "paper"}
    combiner : estimator or str, optional
        Combines the pool's outputs; by default `FormulaRegressor`. A string is a `BlendRegressor`
        method, such as "mean" or "nnls". Any scikit-learn regressor works too, but has no formula.
    pool_size : int, optional
        By default the preset's.
    max_neurons : int, optional
        A limit on each network's hidden neurons.
    space : structure.Space, optional
        The structures to search, instead of the preset's. It can have your activations and genes.
    trainer : networks.Trainer, optional
        Trains every perceptron, instead of the trainer that suits its size.
    cv : int, splitter or list of splits, optional
        The folds. Pass a splitter, or `groups` to `fit`, if rows are not independent.
    population_size, generations : int, optional
        Of the structure search. `generations` is by default 0, so that only the initial structures
        are evaluated; the paper's preset has 10.
    max_time : float, optional
        Seconds for the whole fit, compilation aside. It shortens a fit, and never lengthens one.
    configure : callable, optional
        Gets the structure toolbox before the run, to re-register aliases.
    checkpoint : str or path, optional
        A file that the fit is saved to, and resumes from if it exists. Other data is refused.
    warm_start : bool
        Resume from the previous fit, on the same data, with a larger budget.
    n_jobs : int
        Threads; -1 uses all cores. The model does not depend on it.
    verbose : bool
    random_state : int, Generator or None

    Attributes
    ----------
    model_ : Model
        Contains all the attributes below, except `run_`.
    inputs_ : list of str
        The evolved inputs, in the table's own column names.
    formula_ : ensemble.Formula
        Over n0, n1, ..., the networks of `pool_`. `predict` runs only those that it names.
    front_ : list of ensemble.Formula
        Smaller formulas, and then `formula_`. Assign one to `formula_` to predict with it.
    pool_ : structure.Pool
        Its networks read the matrix that `encode` returns.
    run_ : Run
        The structure search. The formula's is `combiner_.run_`.
    oof_prediction_ : ndarray
        For each training row, the prediction of networks that were not trained on it.
    oof_error_, oof_score_ : float
        Their RMSE (one for each output) and R²: estimates for new rows.
    feature_importances_ : ndarray of shape (columns,)
        Fractions that sum to 1. It can be indexed by column name, and has `to_dict()`.

    Examples
    --------
    >>> from deap_nn import problems
    >>> X, y = problems.surface(2, random_state=0)
    >>> model = EvolvedEnsembleRegressor(random_state=0).fit(X[:120], y[:120])
    >>> model.score(X[120:], y[120:]) > 0.999
    True
    """

    _formula_class, _blend_class = FormulaRegressor, BlendRegressor

    def __init__(
        self,
        *,
        loss: str | Loss = "squared_error",
        quantile: float | None = None,
        target_bounds: tuple[float | None, float | None] | None = None,
        effort: float = 1.0,
        preset: str = "tuned",
        combiner: Any = None,
        pool_size: int | None = None,
        max_neurons: int | None = None,
        space: Space | None = None,
        trainer: Trainer | None = None,
        cv: Any = None,
        population_size: int | None = None,
        generations: int | None = None,
        max_time: float | None = None,
        configure: Callable[[base.Toolbox], object] | None = None,
        checkpoint: FilePath | None = None,
        warm_start: bool = False,
        n_jobs: int | None = -1,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())


class EvolvedEnsembleClassifier(Classification, _EvolvedEnsemble):
    """`EvolvedEnsembleRegressor` for classes, with calibrated probabilities.

    The formula is applied to the networks' scores for each class, and a softmax follows.
    `oof_prediction_` contains probabilities, `oof_score_` is the accuracy, and `oof_error_` is
    1 minus the accuracy.

    Parameters
    ----------
    class_weight : dict, "balanced" or None
    """

    _formula_class, _blend_class = FormulaClassifier, BlendClassifier

    def __init__(
        self,
        *,
        effort: float = 1.0,
        preset: str = "tuned",
        combiner: Any = None,
        pool_size: int | None = None,
        max_neurons: int | None = None,
        space: Space | None = None,
        trainer: Trainer | None = None,
        cv: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        population_size: int | None = None,
        generations: int | None = None,
        max_time: float | None = None,
        configure: Callable[[base.Toolbox], object] | None = None,
        checkpoint: FilePath | None = None,
        warm_start: bool = False,
        n_jobs: int | None = -1,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())
