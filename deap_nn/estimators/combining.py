"""Estimators on columns of predictions: the evolved formula, and the plain blends."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from deap import base

from deap_nn import ensemble
from deap_nn.ensemble import Formula
from deap_nn.ensemble.baselines import GA_METHODS
from deap_nn.ensemble.combiners import VOTING_METHODS
from deap_nn.estimators.base import Estimator
from deap_nn.estimators.config import FitConfig, Stage, run_search
from deap_nn.estimators.stacking_inputs import read_members
from deap_nn.estimators.tasks import Classification, Regression
from deap_nn.estimators.training_data import TrainingData
from deap_nn.model import Model
from deap_nn.networks import Loss, Predictor
from deap_nn.networks.predictor import stack_scores
from deap_nn.support.checks import as_generator, check_choice, check_int
from deap_nn.support.deadline import Deadline
from deap_nn.support.paths import FilePath

# The fraction of the rows on which each preset validates its evolved formulas.
_VALIDATION_FRACTIONS = {"tuned": 1 / 3, "paper": 0.0}
# A formula seldom beats the blend of trained models, so these reduce the toolbox's defaults.
_SEARCH_SIZES: dict[str, dict[str, Any]] = {
    "tuned": {"population_size": 100, "generations": 20},
    "paper": {},
}


class FormulaEstimator(Estimator):
    """An estimator whose result is a `Formula`."""

    @property
    def formula_(self) -> Formula | None:
        """The formula that predicts. Assign one of `front_` to predict with that instead."""
        return self._get_model().formula

    @formula_.setter
    def formula_(self, formula: Formula) -> None:
        model = self._get_model()
        expected = len(model.networks), model.n_outputs, model.loss.link
        if (
            not isinstance(formula, Formula)
            or (len(formula.names), len(formula.center), formula.link) != expected
        ):
            raise ValueError(f"formula_ must be a formula over this model's pool; got {formula!r}.")
        legacy = model.legacy
        if legacy is not None and formula is not model.formula:
            legacy = legacy.drop_memory()
        self.model_ = replace(model, combiner=formula, legacy=legacy)

    @property
    def front_(self) -> list[Formula]:
        """Smaller formulas, in ascending size and descending error, and then the selected one."""
        return list(self._get_model().front)

    @property
    def pool_(self) -> Sequence[Predictor]:
        """The networks that the formula calls n0, n1 and so on."""
        return self._get_model().networks

    @property
    def has_class_weights(self) -> bool:
        return isinstance(self, Classification) and self.class_weight is not None

    def combine_pool(
        self, outputs: np.ndarray, rows: np.ndarray, data: TrainingData, stage: Stage
    ) -> list[Formula]:
        """Return the front for an ensemble's pool. `stage` gives the default seed and deadline."""
        config = self._resolve_config()
        deadline = min(
            Deadline(self.max_time), stage.deadline, key=lambda limit: limit.remaining_seconds
        )
        if self.random_state is not None:
            entropy = int(as_generator(self.random_state).integers(2**63))
            stage = replace(stage, seed=np.random.SeedSequence(entropy))
        return self._fit_front(outputs, rows, data, config, replace(stage, deadline=deadline))

    def _fit_front(
        self,
        outputs: np.ndarray,
        rows: np.ndarray,
        data: TrainingData,
        config: FitConfig,
        stage: Stage,
    ) -> list[Formula]:
        """Return the front for the members' `outputs` for `rows`, the selected formula last."""
        raise NotImplementedError

    def _fit_model(self, data: TrainingData, config: FitConfig, stage: Stage) -> Model:
        X, targets = data.features.X, data.targets
        readers = read_members(data.features, targets, stage.spawn("members", 0.1).deadline)
        names, members = zip(*readers, strict=True)
        if self.has_class_weights:
            # One formula serves all classes, so only its members can favor some of them.
            members = tuple(
                member.rescaled(1.0, targets.class_offsets(member.scores(X))) for member in members
            )
        formulas = self._fit_front(stack_scores(members, X), np.arange(len(X)), data, config, stage)
        front = tuple(replace(formula, names=names) for formula in formulas)
        return replace(data.create_model(members, front[-1]), front=front)


class _Formula(FormulaEstimator):
    functions: Sequence[str] | None
    max_size: int | None

    def _resolve_config(self) -> FitConfig:
        if self.functions is not None:
            ensemble.primitive_set(1, self.functions)
        if self.max_size is not None:
            check_int("max_size", self.max_size)
        return super()._resolve_config()

    def _fit_front(
        self,
        outputs: np.ndarray,
        rows: np.ndarray,
        data: TrainingData,
        config: FitConfig,
        stage: Stage,
    ) -> list[Formula]:
        toolbox = ensemble.toolbox(
            outputs,
            data.targets.take(rows),
            preset=config.preset,
            functions=self.functions,
            max_size=self.max_size,
            validation=_VALIDATION_FRACTIONS[config.preset],
            groups=None if data.groups is None else data.groups[rows],
            max_time=stage.deadline.allocate_seconds(1),
            random_state=stage.spawn("formula").seed,
        )
        toolbox.defaults = replace(toolbox.defaults, **_SEARCH_SIZES[config.preset])
        self.run_ = run_search(toolbox, config, stage.spawn("formula", 0.6), is_first_search=False)
        return toolbox.front(self.run_)


class FormulaRegressor(Regression, _Formula):
    """Evolves a formula over columns of predictions; a `final_estimator` for `StackingRegressor`.

    Fit it on out-of-fold predictions. With several outputs, each model has a column per output.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "poisson", "gamma", "quantile"} or Loss
    quantile : float, optional
        For `loss="quantile"`: the fraction of targets that should lie below their predictions.
    target_bounds : (low, high), optional
        Known limits of the target, such as `(0, None)`. Predictions and intervals are clipped.
    preset : {"tuned", "paper"}
        Tuned keeps a blend unless an evolved formula is significantly better on held-out rows.
    functions : sequence of str, optional
        Some of `ensemble.FUNCTIONS`.
    max_size : int, optional
        The most nodes in the formula.
    population_size, generations : int, optional
        By default 100 and 20; for the paper's preset, 200 and 50.
    max_time : float, optional
        Seconds.
    configure : callable, optional
        Gets the toolbox before the run, to re-register aliases or add primitives.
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
    formula_ : ensemble.Formula
    front_ : list of ensemble.Formula
        Smaller formulas, rising in size and falling in error, and then `formula_`.
    run_ : Run

    Examples
    --------
    >>> y = np.linspace(0, 10, 60)
    >>> columns = np.column_stack([y + np.sin(y), y - np.sin(y), np.cos(y)])
    >>> FormulaRegressor(random_state=0).fit(columns, y).formula_.members
    (0, 1)
    """

    def __init__(
        self,
        *,
        loss: str | Loss = "squared_error",
        quantile: float | None = None,
        target_bounds: tuple[float | None, float | None] | None = None,
        preset: str = "tuned",
        functions: Sequence[str] | None = None,
        max_size: int | None = None,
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


class FormulaClassifier(Classification, _Formula):
    """Evolves a formula over models' class scores; a `final_estimator` for `StackingClassifier`.

    Each model has a column of probabilities or decision values per class, or one for two classes.
    Parameters and attributes are those of `FormulaRegressor`, and:

    Parameters
    ----------
    class_weight : dict, "balanced" or None
    """

    def __init__(
        self,
        *,
        preset: str = "tuned",
        functions: Sequence[str] | None = None,
        max_size: int | None = None,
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


class _Blend(FormulaEstimator):
    preset = "tuned"
    method: str
    n_members: int

    def _resolve_config(self) -> FitConfig:
        methods = [
            name
            for name in (*ensemble.METHODS, *GA_METHODS)
            if isinstance(self, Classification) or name not in VOTING_METHODS
        ]
        check_choice("method (or combiner)", self.method, methods)
        check_int("n_members", self.n_members)
        return super()._resolve_config()

    def _fit_front(
        self,
        outputs: np.ndarray,
        rows: np.ndarray,
        data: TrainingData,
        config: FitConfig,
        stage: Stage,
    ) -> list[Formula]:
        targets, stage = data.targets.take(rows), stage.spawn(self.method, 0.9)
        if self.method not in GA_METHODS:
            return [ensemble.blend(outputs, targets, self.method)]
        toolbox = ensemble.blend_toolbox(
            outputs, targets, self.method, n_members=self.n_members, random_state=stage.seed
        )
        self.run_ = run_search(toolbox, config, stage, is_first_search=False)
        return [toolbox.decode(self.run_.best)]


class BlendRegressor(Regression, _Blend):
    """A weighted sum of columns of predictions: the baselines for `FormulaRegressor`.

    Parameters
    ----------
    method : {"nnls", "greedy", "mean", "weighted_mean", "gasen", "ga1", "ga2"}
        See `ensemble.blend` and `ensemble.blend_toolbox`.
    n_members : int
        How many models "ga1" picks.
    population_size, generations, max_time, configure, n_jobs, verbose, random_state
        For the three GAs, as in `FormulaRegressor`.
    loss, quantile, target_bounds, checkpoint, warm_start
        As in `FormulaRegressor`.

    Attributes
    ----------
    formula_ : ensemble.Formula
    """

    def __init__(
        self,
        method: str = "nnls",
        *,
        loss: str | Loss = "squared_error",
        quantile: float | None = None,
        target_bounds: tuple[float | None, float | None] | None = None,
        n_members: int = 5,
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


class BlendClassifier(Classification, _Blend):
    """`BlendRegressor` for class scores, which also has the methods "vote" and "weighted_vote"."""

    def __init__(
        self,
        method: str = "nnls",
        *,
        n_members: int = 5,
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
