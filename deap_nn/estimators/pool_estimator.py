"""The base of the estimators that search for structures, and report out-of-fold errors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.estimators.base import Estimator
from deap_nn.estimators.config import FitConfig, Stage
from deap_nn.estimators.stages import Combination, fit_pool_model
from deap_nn.estimators.training_data import TrainingData
from deap_nn.evolution import Run, Toolbox
from deap_nn.model import Assessment, Model
from deap_nn.model.importance import Importances
from deap_nn.networks import Predictor, Trainer
from deap_nn.structure import Pool, Space
from deap_nn.structure.toolboxes import check_components, get_default_fold_count
from deap_nn.support.budget import Budget
from deap_nn.support.checks import check_int

# The values of `FitConfig` for each preset. The paper's are the defaults of that class.
PRESET_VALUES: dict[str, dict[str, Any]] = {
    "paper": {},
    "tuned": {
        "column_search": "probabilistic",
        "input_search": "genetic",
        "selects_out_of_fold": True,
        "balances_outputs": True,
        "has_linear_baseline": True,
    },
}


class PoolEstimator(Estimator):
    """An estimator that runs the stages of `fit_pool_model`. A subclass defines `_combine`."""

    _default_generations: ClassVar[dict[str, int]]
    cv: Any
    effort: float
    max_neurons: int | None
    space: Space | None
    trainer: Trainer | None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. If this fails or is interrupted, a previous fit is left unchanged.

        Parameters
        ----------
        X : array, list of rows, sparse matrix, or pandas, polars or Arrow table
        y : array-like of shape (rows,) or (rows, outputs)
        sample_weight : array-like of shape (rows,), optional
            Relative weights. A row of weight 0 is ignored.
        groups : array-like of shape (rows,), optional
            Rows of one group stay in one fold. A splitter given as `cv` also receives them.
        """
        return self._fit_table(X, y, sample_weight, groups)

    def _resolve_config(self) -> FitConfig:
        config, budget = super()._resolve_config(), Budget.from_effort(self.effort)
        check_components(self.space, self.trainer)
        values = dict(PRESET_VALUES[self.preset])
        if self.max_neurons is not None:
            check_int("max_neurons", self.max_neurons, 0)
            # A network that is to be written as an equation reads only the table's columns.
            values["input_search"] = None
        default_generations = self._default_generations[self.preset]
        return replace(
            config,
            generations=default_generations if self.generations is None else self.generations,
            budget=budget,
            cv=get_default_fold_count(self.preset, budget) if self.cv is None else self.cv,
            space=self.space,
            trainer=self.trainer,
            max_neurons=self.max_neurons,
            **values,
        )

    def _fit_model(self, data: TrainingData, config: FitConfig, stage: Stage) -> Model:
        return fit_pool_model(data, config, stage, self._combine, self._record_search)

    def _combine(
        self, data: TrainingData, pool: Pool, config: FitConfig, stage: Stage
    ) -> Combination:
        raise NotImplementedError

    def _record_search(self, toolbox: Toolbox, run: Run) -> None:
        self.run_, self.space_ = run, toolbox.space

    def _get_assessment(self) -> Assessment:
        assessment = self._get_model().assessment
        assert assessment is not None
        return assessment

    @property
    def pool_(self) -> Sequence[Predictor]:
        """The networks, with their out-of-fold outputs and errors, as a `structure.Pool`."""
        return self._get_assessment().pool

    @property
    def oof_prediction_(self) -> np.ndarray:
        """For each training row, the prediction of networks that were not trained on it."""
        predictions = self._get_assessment().predictions
        if predictions is None:
            raise AttributeError("A model that was loaded from a file has no oof_prediction_.")
        return predictions[:, 0] if self.model_.flat else predictions

    @property
    def oof_error_(self) -> float | np.ndarray:
        """The expected RMSE of each output on new rows, or the misclassification rate."""
        errors, model = self._get_assessment().errors, self.model_
        return float(errors[0]) if model.flat or model.classes is not None else errors

    @property
    def oof_score_(self) -> float:
        """The expected R² or accuracy on new rows."""
        return self._get_assessment().score

    @property
    def oof_metrics_(self) -> dict[str, float]:
        """The out-of-fold "r2" and "d2", or "accuracy", "log_loss" and "roc_auc"."""
        return dict(self._get_assessment().metrics)

    @property
    def feature_importances_(self) -> Importances:
        """A fraction for each column, summing to 1. It accepts names as indices: see `to_dict`."""
        return self._get_assessment().importances
