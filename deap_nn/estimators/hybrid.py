"""Networks of one hidden layer from the hybrid GA, as scikit-learn estimators."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from deap import base
from sklearn.utils import Tags

from deap_nn import hybrid
from deap_nn.data.folds import Fold, make_folds
from deap_nn.data.selection import is_significantly_better
from deap_nn.estimators.base import Estimator
from deap_nn.estimators.config import FitConfig, Stage, run_search
from deap_nn.estimators.output_weights import apply_output_weights
from deap_nn.estimators.tasks import Classification, Regression
from deap_nn.estimators.training_data import TrainingData
from deap_nn.evolution import Toolbox
from deap_nn.hybrid.genome import MAX_LAYER_WIDTH, check_population_size
from deap_nn.hybrid.local_search import (
    DECAYS,
    compute_validation_scores,
    cross_validate_decay,
    minimize_loss,
)
from deap_nn.inputs import with_label_effects
from deap_nn.model import Model, OneNetwork
from deap_nn.networks import Features, Loss, Network, Predictor, Targets, TrainingSet
from deap_nn.support.checks import check_int, check_real
from deap_nn.support.deadline import Deadline
from deap_nn.support.paths import FilePath

# The search uses at most _MAX_SEARCH_ROWS rows. The final training uses all rows.
_MAX_SEARCH_ROWS = 2500
_MAX_DEFAULT_WIDTH = 48
_STAGE_NAME = "hybrid GA"
_NOISY_SETTINGS: dict[str, Any] = {
    "goal": "loss",
    "activation": "silu",
    "spread": 0.5,
    "max_rows": _MAX_SEARCH_ROWS,
    "generations": 4,
}
# High-frequency neurons fit oscillating targets, such as two spirals or parity, which weight decay
# removes from a SiLU network. They are validated if X has at most _MAX_PERIODIC_ELEMENTS elements,
# and selected if they are better by _PERIODIC_STANDARD_ERRORS.
_PERIODIC_SETTINGS: dict[str, Any] = _NOISY_SETTINGS | {
    "activation": "sine",
    "spread": 9.0,
    "decay": 0.02,
    "generations": 1,
}
_PERIODIC_STANDARD_ERRORS = 2.0
_MAX_PERIODIC_ELEMENTS = 10_000
# Their validation ends once their loss exceeds _ABANDON_LOSS_RATIO times that of the best decay.
_ABANDON_LOSS_RATIO = 1.1
# Of five folds, only enough are used to validate about _VALIDATION_ROWS rows.
_VALIDATION_ROWS = 400
_FOLD_STEPS = 60

_PARAMETERS = """

    Parameters
    ----------
    hidden : int, optional
        Hidden neurons, at most 2,000. By default from 8 to 48: more for more rows and outputs, and
        for fewer columns.
    decay : float, optional
        Weight decay of the tuned preset, relative to a loss that is summed over rows. By default it
        is chosen by cross-validation, as is the activation. A full truth table is fitted exactly.
    preset : {"tuned", "paper"}
        "paper" fits every training row regardless of noise, and requires classes.
    population_size, generations : int, optional
    max_time : float, optional
        Seconds for the whole fit.
    configure : callable, optional
        Called with the toolbox before the run, to re-register any alias.
    checkpoint : str or path, optional
        A file that the fit is saved to, and resumes from if it exists. Other data is refused.
    warm_start : bool
        Resume from the previous fit, on the same data, with a larger budget.
    n_jobs : int or None
        Threads; -1 uses all cores. The result does not depend on it.
    verbose : bool
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    network_ : Network
        The best individual after its final training. It reads the matrix that `encode` returns.
    run_ : Run
    decay_ : float
        0 under the paper preset.
"""


class _HybridGA(Estimator):
    hidden: int | None
    decay: float | None

    @property
    def network_(self) -> Predictor:
        """The network that predicts. It reads the matrix that `encode` returns."""
        return self._get_model().used[0]

    def _resolve_config(self) -> FitConfig:
        if self.hidden is not None:
            check_int("hidden", self.hidden, 1, MAX_LAYER_WIDTH)
        if self.decay is not None:
            check_real("decay", self.decay, 1e-9, 1e9)
        return super()._resolve_config()

    def _fit_model(self, data: TrainingData, config: FitConfig, stage: Stage) -> Model:
        features = with_label_effects(data.features, data.targets, data.groups)
        X, create_toolbox = features.matrix(), _TOOLBOX_FACTORIES[config.preset]
        toolbox, self.decay_, score_factor = create_toolbox(self, X, data, stage)
        search = stage.spawn(_STAGE_NAME, 0.7)
        if hasattr(toolbox, "improve"):
            toolbox.register("improve", toolbox.improve, deadline=search.deadline)
        self.run_ = run_search(toolbox, config, search)
        network = toolbox.finish(
            self.run_.best, max_time=stage.deadline.allocate_seconds(1)
        ).network
        network = network if network.link == data.targets.link else _convert_to_softmax(network)
        if self.decay_:
            network = network.rescaled(score_factor)
            network = network.rescaled(1.0, self._compute_bias_corrections(network, X, data, stage))
        return data.create_model((network.reading(features),), OneNetwork(0))

    def _compute_bias_corrections(
        self, network: Network, X: np.ndarray, data: TrainingData, stage: Stage
    ) -> np.ndarray:
        """Return the offsets that restore the class frequencies, or the target's sum or quantile.

        Weight decay shrinks the output biases, and so moves a rare class toward equal probability.
        """
        targets, activations = data.targets, network.output_units(X)
        if not targets.loss.numeric:
            return targets.class_offsets(activations)
        if not targets.loss.predicts_mean and len(X) > 1:
            # Training errors are smaller than those of new rows, so their quantile is too small.
            training_set = TrainingSet(network, X, targets)
            rng = stage.spawn("bias correction").create_rng()
            for train_indices, validation_indices in make_folds(5, targets, data.groups, rng):
                weights = minimize_loss(
                    training_set.take(train_indices),
                    network.weights,
                    self.decay_,
                    _FOLD_STEPS,
                    stage.deadline,
                )
                fold_network = network.with_weights(weights)
                activations[validation_indices] = fold_network.output_units(X, validation_indices)
        return targets.best_offsets(lambda offsets: network.scores_of(activations + offsets))


def _create_paper_toolbox(
    model: _HybridGA, X: np.ndarray, data: TrainingData, stage: Stage
) -> tuple[Toolbox, float, float]:
    """Return the published method's toolbox, its decay of 0, and its score factor of 1."""
    if model.decay is not None:
        raise ValueError("decay must be None under preset='paper', which has no decay.")
    rows, settings_stage = np.arange(len(X)), stage.spawn("settings")
    has_time_limit = settings_stage.get_or_compute(lambda: model.max_time is not None)
    if has_time_limit and len(X) > _MAX_SEARCH_ROWS:
        # An evaluation cannot be interrupted, and on all rows it might exceed `max_time`.
        rows = np.sort(settings_stage.create_rng().choice(rows, _MAX_SEARCH_ROWS, replace=False))
    hidden = model.hidden or _choose_width(X, data.targets)
    bits, seed = _encode_as_bits(data.targets).take(rows), stage.spawn(_STAGE_NAME).seed
    return hybrid.toolbox(X[rows], bits, hidden, preset="paper", random_state=seed), 0.0, 1.0


def _create_tuned_toolbox(
    model: _HybridGA, X: np.ndarray, data: TrainingData, stage: Stage
) -> tuple[Toolbox, float, float]:
    """Return the tuned toolbox with validated settings, its decay, and its score factor."""
    is_exact, settings_stage = is_truth_table(X, data.targets), stage.spawn("settings", 0.4)
    targets = data.targets if is_exact else apply_output_weights(Features.of(X), data.targets)
    hidden, rng = model.hidden or _choose_width(X, targets), settings_stage.create_rng()
    create_toolbox = partial(hybrid.toolbox, X, targets, hidden=hidden, random_state=rng)

    def choose_settings() -> tuple[dict[str, Any], float]:
        if model.decay is not None:
            return _NOISY_SETTINGS | {"decay": model.decay}, 1.0
        if is_exact:
            return {"goal": "loss", "generations": 10} if targets.loss.numeric else {}, 1.0
        # An interpolating network needs about one weight per row.
        width = model.hidden or max(min(len(X) // (X.shape[1] + 3), _MAX_DEFAULT_WIDTH), hidden)
        deadline = settings_stage.deadline
        return _select_settings(model, create_toolbox, width, data.groups, rng, deadline)

    settings, score_factor = settings_stage.get_or_compute(choose_settings)
    toolbox = create_toolbox(**settings, random_state=stage.spawn(_STAGE_NAME).seed)
    return toolbox, _get_evaluator(toolbox).decay, score_factor


def _select_settings(
    model: _HybridGA,
    create_toolbox: Callable[..., Toolbox],
    periodic_width: int,
    groups: np.ndarray | None,
    rng: np.random.Generator,
    deadline: Deadline,
) -> tuple[dict[str, Any], float]:
    """Return the toolbox settings that cross-validation selects, and a factor for the scores."""
    evaluator = _get_evaluator(create_toolbox(**_NOISY_SETTINGS))
    check_population_size(evaluator.layout, model.population_size or 1)
    rows, targets = evaluator.rows, evaluator.targets.take(evaluator.rows)
    groups = rows if groups is None else groups[rows]
    if not np.ptp(groups):
        return _NOISY_SETTINGS | {"decay": DECAYS[0]}, 1.0
    folds = make_folds(5, targets, groups, rng)[: math.ceil(5 * _VALIDATION_ROWS / len(rows))]
    decay, losses = cross_validate_decay(
        evaluator.data, targets, folds, rng, deadline, model.n_jobs
    )
    if evaluator.X.size <= _MAX_PERIODIC_ELEMENTS and not deadline.passed:
        settings = _PERIODIC_SETTINGS | {"hidden": periodic_width}
        toolbox = create_toolbox(**settings)
        if factor := _validate_candidate(toolbox, rows, folds, groups, losses, deadline):
            return settings, factor
    return _NOISY_SETTINGS | {"decay": decay}, 1.0


def _validate_candidate(
    toolbox: Toolbox,
    rows: np.ndarray,
    folds: list[Fold],
    groups: np.ndarray,
    baseline_losses: np.ndarray,
    deadline: Deadline,
) -> float | None:
    """Return the inverse temperature of the networks of `toolbox`, if they beat `baseline_losses`.

    A weakly regularized network is overconfident, so its class scores are calibrated on the
    validation rows before they are compared. `folds` and `groups` refer to `rows`.
    """
    evaluator = _get_evaluator(toolbox)
    data, indices = evaluator.all_data.take(rows), np.empty(0, np.intp)
    scores = np.empty((0, evaluator.targets.n_outputs))
    for fold in folds:
        weights = toolbox.decode(toolbox.individual()).weights
        fold_scores = compute_validation_scores(data, weights, evaluator.decay, fold, deadline)
        if fold_scores is None:
            return None
        indices, scores = np.append(indices, fold[1]), np.vstack([scores, fold_scores])
        targets = evaluator.targets.take(rows[indices])
        factor = targets.best_sharpness(scores)
        losses = targets.row_losses(factor * scores)
        if losses.sum() > _ABANDON_LOSS_RATIO * baseline_losses[: len(losses)].sum():
            return None
    group_indices = np.unique(groups[indices], return_inverse=True)[1]
    is_better = is_significantly_better(
        losses, baseline_losses, _PERIODIC_STANDARD_ERRORS, group_indices
    )
    return factor if is_better else None


_TOOLBOX_FACTORIES = {"paper": _create_paper_toolbox, "tuned": _create_tuned_toolbox}


class HybridGARegressor(Regression, _HybridGA):
    """Regression by a network with an evolved hidden layer and an exact output layer.

    In addition to the parameters below, it takes `loss`, `quantile` and `target_bounds`, as
    `EvolvedEnsembleRegressor` does.
    """

    __doc__ = (__doc__ or "") + _PARAMETERS
    # The paper's method counts correct binary outputs, so it cannot fit numbers.
    _presets = ("tuned",)

    def __init__(
        self,
        hidden: int | None = None,
        *,
        loss: str | Loss = "squared_error",
        quantile: float | None = None,
        target_bounds: tuple[float | None, float | None] | None = None,
        decay: float | None = None,
        preset: str = "tuned",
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


class HybridGAClassifier(Classification, _HybridGA):
    """Binary, multi-class and multi-label classification by a network from the hybrid GA.

    In addition to the parameters below, it takes `class_weight`: None, "balanced" or a dict.
    """

    __doc__ = (__doc__ or "") + _PARAMETERS

    def __init__(
        self,
        hidden: int | None = None,
        *,
        decay: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        preset: str = "tuned",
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def is_truth_table(X: np.ndarray, targets: Targets) -> bool:
    """Return whether all columns are binary, and each input pattern occurs with one target."""
    X = X[:, np.ptp(X, axis=0) > 0]
    if not 0 < X.shape[1] <= math.log2(len(X)):
        return False
    table = np.column_stack([X, targets.values])
    if not ((table == table.min(axis=0)) | (table == table.max(axis=0))).all():
        return False
    return len(np.unique(X, axis=0)) == len(np.unique(table, axis=0)) == 2 ** X.shape[1]


def _get_evaluator(toolbox: base.Toolbox) -> hybrid.SolvedOutputs:
    return toolbox.evaluate.func


def _choose_width(X: np.ndarray, targets: Targets) -> int:
    return int(
        np.clip(min(math.sqrt(targets.values.size), 4000 / X.shape[1]), 8, _MAX_DEFAULT_WIDTH)
    )


def _encode_as_bits(targets: Targets) -> Targets:
    """Return a sigmoid output for each class or label; two classes share one."""
    first = int(targets.loss.exclusive and targets.n_outputs == 2)
    return Targets.of(targets.values[:, first:], len(targets), "multilabel", targets.weights[:, 0])


def _convert_to_softmax(network: Network) -> Network:
    """Convert the sigmoid outputs of `_encode_as_bits` to the equivalent class scores."""
    shape = network.architecture
    first, second = shape.matrices(network.weights)
    if shape.n_outputs == 1:
        shape, second = replace(shape, n_outputs=2), np.vstack([-second, second]) / 2
    return Network(
        shape, np.concatenate([first, second], axis=None), network.inputs, link="softmax"
    )
