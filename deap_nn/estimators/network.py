"""Estimators that design one small network: method 2."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from deap import base

from deap_nn.estimators.config import FitConfig, Stage
from deap_nn.estimators.diagnostics import select_out_of_fold
from deap_nn.estimators.pool_estimator import PoolEstimator
from deap_nn.estimators.stages import Combination
from deap_nn.estimators.tasks import Classification, RegressionWithIntervals
from deap_nn.estimators.training_data import TrainingData
from deap_nn.model import OneNetwork
from deap_nn.networks import Loss, Predictor, Trainer
from deap_nn.structure import Pool, Space
from deap_nn.support.paths import FilePath

_FINALIST_COUNT = 4
_POOL_OVERRIDES: dict[str, dict[str, Any]] = {
    "tuned": {"is_complementary": False, "fold_networks": "typical"},
    "paper": {},
}


class _EvolvedNetwork(PoolEstimator):
    _default_generations: ClassVar = {"tuned": 1, "paper": 10}

    @property
    def network_(self) -> Predictor:
        """The network that predicts. It reads the matrix that `encode` returns."""
        return self._get_model().used[0]

    def _resolve_config(self) -> FitConfig:
        config = super()._resolve_config()
        return replace(
            config, pool_size=_FINALIST_COUNT, pool_overrides=_POOL_OVERRIDES[self.preset]
        )

    def _combine(
        self, data: TrainingData, pool: Pool, config: FitConfig, stage: Stage
    ) -> Combination:
        # The pool is in the order of the search's fitness, which uses only the first folds.
        index = int(pool.errors.argmin()) if config.selects_out_of_fold else 0
        scores = select_out_of_fold(pool, data.targets)[1][:, index]
        return Combination(data.create_model(pool.networks, OneNetwork(index)), data, pool, scores)


class EvolvedNetworkRegressor(RegressionWithIntervals, _EvolvedNetwork):
    """One network, whose structure a probabilistic GA designs.

    Parameters
    ----------
    max_neurons : int, optional
        A limit on hidden neurons, for a network small enough to write as an equation.
    generations : int, optional
        By default 1; the paper's preset has 10.
    preset, cv, population_size, max_time, configure, n_jobs, verbose, random_state
        As for `EvolvedEnsembleRegressor`.
    loss, quantile, target_bounds, effort, space, trainer, checkpoint, warm_start
        As for `EvolvedEnsembleRegressor`.

    Attributes
    ----------
    network_ : Network
        It reads the matrix that `encode` returns.
    pool_ : structure.Pool
        The best few networks, whose disagreement informs the intervals.
    inputs_, run_, oof_prediction_, oof_error_, oof_score_, feature_importances_
        As for `EvolvedEnsembleRegressor`.

    Examples
    --------
    >>> from deap_nn import problems
    >>> X, y = problems.surface(1, random_state=0)
    >>> model = EvolvedNetworkRegressor(max_neurons=4, generations=1, random_state=0).fit(X, y)
    >>> model.network_.n_neurons <= 4, model.oof_score_ > 0.999
    (True, True)
    """

    def __init__(
        self,
        *,
        loss: str | Loss = "squared_error",
        quantile: float | None = None,
        target_bounds: tuple[float | None, float | None] | None = None,
        effort: float = 1.0,
        preset: str = "tuned",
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


class EvolvedNetworkClassifier(Classification, _EvolvedNetwork):
    """`EvolvedNetworkRegressor` for classes, with calibrated probabilities.

    Parameters
    ----------
    class_weight : dict, "balanced" or None
    """

    def __init__(
        self,
        *,
        effort: float = 1.0,
        preset: str = "tuned",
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
