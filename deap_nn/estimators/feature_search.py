"""The feature search of a fit, which evolves column scales and new inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from deap_nn.ensemble import blends
from deap_nn.ensemble.table import PoolTable
from deap_nn.estimators.config import FitConfig, Stage
from deap_nn.estimators.training_data import TrainingData
from deap_nn.evolution import Toolbox, evolve
from deap_nn.inputs import with_label_effects
from deap_nn.inputs.feature_search import find_feature_specs
from deap_nn.inputs.toolboxes import FeatureSearchData
from deap_nn.networks import Features, Targets
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.structure.column_search import create_column_toolbox
from deap_nn.structure.input_transforms import InputTransformCache
from deap_nn.support.deadline import Deadline

type ToolboxFactory = Callable[[InputTransformCache, np.ndarray | None], Toolbox]

# With fewer than _MIN_ROWS_PER_COLUMN rows per column, some columns fit the targets by chance.
_MIN_ROWS_PER_COLUMN = 4
_MIN_INDEPENDENT_ROWS = 30
_LEADING_COLUMN_COUNT = 20
# On a wider table, inputs are built only from the _MAX_SEARCH_COLUMNS with the largest scales.
_MAX_SEARCH_COLUMNS = 300


class FeatureSearch:
    """Alternates between column scales, baseline networks, and inputs that explain their errors."""

    def __init__(
        self, data: TrainingData, config: FitConfig, create_toolbox: ToolboxFactory
    ) -> None:
        self.data, self.config, self.create_toolbox = data, config, create_toolbox
        self.initial_features = with_label_effects(data.features, data.targets, data.groups)
        group_count = len(data.targets) if data.groups is None else data.groups.max() + 1
        self.has_enough_rows = group_count >= _MIN_INDEPENDENT_ROWS
        self._toolbox: Toolbox | None = None

    def run(self, stage: Stage) -> dict[str, Any]:
        """Return the result as plain data, which a checkpoint can store, for `build_toolbox`."""
        features, scales, config = self.initial_features, None, self.config
        rng, deadline = stage.create_rng(), Deadline(stage.deadline.allocate_seconds(0.5))
        searches_inputs = config.input_search is not None and self.has_enough_rows
        rounds: list[dict[str, Any]] = []
        while True:
            transforms = InputTransformCache(features)
            scales = self._update_scales(transforms, scales, rng, deadline)
            self._toolbox = self.create_toolbox(transforms, scales)
            is_last_round = len(rounds) == config.budget.feature_round_count
            if not searches_inputs or is_last_round or deadline.passed:
                break
            scores = self._blend_baselines(self._toolbox)
            search_data = self._create_search_data(features, scores, scales, rng)
            specs = find_feature_specs(
                search_data, str(config.input_search), config.budget, rng, deadline
            )
            specs = [spec for spec in specs if all(spec not in past["specs"] for past in rounds)]
            if not specs:
                break
            rounds.append({"scores": scores, "specs": specs})
            features = features.with_derived([search_data.fit_derivation(*spec) for spec in specs])
        fold_scales = [] if scales is None else self._evolve_fold_scales(transforms, rng, stage)
        return {"rounds": rounds, "scales": scales, "fold_scales": fold_scales}

    def build_toolbox(self, result: dict[str, Any]) -> Toolbox:
        """Return the structure toolbox for a `result` of `run`.

        Directly after `run`, that is the toolbox whose baselines are already trained.
        """
        toolbox, features = self._toolbox, self.initial_features
        if toolbox is None:
            for past in result["rounds"]:
                rng = np.random.default_rng(0)
                search_data = self._create_search_data(features, past["scores"], None, rng)
                features = features.with_derived(
                    [search_data.fit_derivation(*s) for s in past["specs"]]
                )
            toolbox = self.create_toolbox(InputTransformCache(features), result["scales"])
        builder = toolbox.pool_builder
        builder.config = replace(builder.config, fold_scales=tuple(result["fold_scales"]))
        return toolbox

    def _create_search_data(
        self,
        features: Features,
        scores: np.ndarray,
        scales: np.ndarray | None,
        rng: np.random.Generator,
    ) -> FeatureSearchData:
        column_count, columns, leading = features.X.shape[1], None, ()
        if scales is not None:
            leading = tuple(features.usable[_select_top_indices(scales, _LEADING_COLUMN_COUNT)])
        if column_count > _MAX_SEARCH_COLUMNS:
            is_raw = features.usable < column_count
            weights = np.ones(is_raw.sum()) if scales is None else scales[is_raw]
            columns = features.usable[_select_top_indices(weights, _MAX_SEARCH_COLUMNS)]
            columns = np.union1d(columns, np.flatnonzero(features.roles == "code"))
        search_data = FeatureSearchData.from_arguments(
            features, self.data.targets, scores, self.data.groups, columns, rng
        )
        return replace(search_data, important_columns=leading, is_preliminary=True)

    def _update_scales(
        self,
        transforms: InputTransformCache,
        scales: np.ndarray | None,
        rng: np.random.Generator,
        deadline: Deadline,
    ) -> np.ndarray | None:
        """Evolve new scales, or after `deadline` extend `scales` with ones for the new inputs."""
        features = transforms.features
        if not (self.config.column_search and self.has_enough_rows and features.groups.any()):
            return None
        if not deadline.passed:
            return self._evolve_scales(
                transforms, self.data.targets, rng, deadline.allocate_seconds(0.5)
            )
        if scales is None:
            return None
        return np.append(scales, np.ones(len(features.usable) - len(scales)))

    def _evolve_scales(
        self,
        transforms: InputTransformCache,
        targets: Targets,
        rng: np.random.Generator,
        max_time: float | None,
    ) -> np.ndarray:
        search, budget = str(self.config.column_search), self.config.budget
        toolbox = create_column_toolbox(transforms, targets, search, budget, rng)
        run = evolve(toolbox, generations=budget.column_generations, max_time=max_time)
        return toolbox.decode(run.best).scales

    def _evolve_fold_scales(
        self, transforms: InputTransformCache, rng: np.random.Generator, stage: Stage
    ) -> list[np.ndarray]:
        """On a wide table, repeat the column search on the training rows of each fold.

        Columns that were selected with the validation rows would inflate the out-of-fold scores.
        """
        targets, folds = self.data.targets, self.data.folds
        if _MIN_ROWS_PER_COLUMN * (transforms.features.groups.max() + 1) <= len(targets):
            return []
        fold_scales = []
        for index, (train_indices, _) in enumerate(folds):
            is_training_row = np.isin(np.arange(len(targets)), train_indices)[:, None]
            fold_targets = replace(targets, weights=targets.weights * is_training_row)
            max_time = stage.deadline.allocate_seconds(1 / (len(folds) - index))
            fold_scales.append(self._evolve_scales(transforms, fold_targets, rng, max_time))
        return fold_scales

    def _blend_baselines(self, toolbox: Toolbox) -> np.ndarray:
        """Return the out-of-fold scores of a blend of a few quickly trained networks."""
        outputs = toolbox.pool_builder.compute_baseline_outputs(self.config.n_jobs)
        targets, rows = self.data.targets, np.flatnonzero(np.isfinite(outputs).all(axis=(1, 2)))
        scores = np.full(targets.values.shape, np.nan)
        if len(rows):
            table = PoolTable.from_outputs(outputs[rows], targets.take(rows))
            with single_threaded_blas:
                weights = blends.fit_nnls_weights(table.scores, table.targets)
            scores[rows] = targets.center + targets.spread * blends.compute_blend_scores(
                weights, table.scores
            )
        return scores


def _select_top_indices(scales: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of up to `max_count` nonzero `scales`, in descending order of scale."""
    return np.argsort(-scales, kind="stable")[: min(np.count_nonzero(scales), max_count)]
