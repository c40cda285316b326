"""The base of all estimators: parameter validation, the start of a fit, and fitted attributes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from deap import base
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from deap_nn.estimators.config import FitConfig, Stage
from deap_nn.estimators.training_data import (
    Outputs,
    TrainingData,
    assign_rows_to_folds,
    encode_rows,
)
from deap_nn.evolution.checkpoint import CheckpointSection, CheckpointStore
from deap_nn.evolution.fingerprint import compute_fingerprint
from deap_nn.evolution.run import check_budget
from deap_nn.model import Model
from deap_nn.support.checks import PRESETS, as_generator, check_choice, check_n_jobs
from deap_nn.support.deadline import Deadline, report_compilation
from deap_nn.support.json_envelope import wrap_parse_errors
from deap_nn.support.paths import FilePath
from deap_nn.support.rich_output import render_rich_output
from deap_nn.tables import TableEncoder
from deap_nn.tables.frames import count_rows

# A refit discards these attributes. A subclass may set others before it calls our `fit`.
_FITTED_ATTRIBUTES = {
    *("model_", "run_", "space_", "combiner_", "decay_"),
    *("n_features_in_", "feature_names_in_"),
}
# These parameters may change when a fit resumes. The combiner has a fingerprint of its own.
_MUTABLE_PARAMETERS = {
    *("generations", "max_time", "pool_size", "combiner", "target_bounds"),
    *("configure", "checkpoint", "warm_start", "n_jobs", "verbose"),
}


class Estimator(BaseEstimator):
    """Base of the estimators. A method defines `_fit_model`, and a task's mixin `_read_outputs`."""

    _presets: ClassVar[tuple[str, ...]] = PRESETS
    preset: str
    population_size: int | None
    generations: int | None
    max_time: float | None
    configure: Callable[[base.Toolbox], object] | None
    checkpoint: FilePath | None
    warm_start: bool
    n_jobs: int | None
    verbose: bool
    random_state: Any
    _checkpoint_store: CheckpointStore | None = None

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` as attributes, unchanged, as scikit-learn requires."""
        for name in arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])

    def _read_outputs(self, y: Any, row_count: int, sample_weight: ArrayLike | None) -> Outputs:
        raise NotImplementedError

    def _fit_model(self, data: TrainingData, config: FitConfig, stage: Stage) -> Model:
        """Return the model, and set the fitted attributes that are not part of it, as `run_`."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model. If this fails or is interrupted, a previous fit is left unchanged.

        Parameters
        ----------
        X : array, list of rows, sparse matrix, or pandas, polars or Arrow table
        y : array-like of shape (rows,) or (rows, outputs)
        sample_weight : array-like of shape (rows,), optional
            Relative weights. A row of weight 0 is ignored.
        """
        return self._fit_table(X, y, sample_weight, None)

    def _fit_table(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, groups: ArrayLike | None
    ) -> Self:
        config, deadline = self._resolve_config(), Deadline(self.max_time)
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        # Fitting a copy keeps the previous fit intact after an exception.
        fitted = copy.copy(self)
        fitted.__dict__ = {k: v for k, v in vars(self).items() if k not in _FITTED_ATTRIBUTES}
        row_count = count_rows(X)
        validate_data(fitted, X, skip_check_array=True)
        try:
            with report_compilation(self.verbose), np.errstate(under="ignore"):
                data = encode_rows(X, fitted._read_outputs(y, row_count, sample_weight))
                store = fitted._checkpoint_store = self._open_checkpoint(data, groups, config)
                stage = Stage(self._get_seed(store), deadline, store)
                rng = stage.spawn("folds").create_rng()
                data = assign_rows_to_folds(data, X, config.cv, groups, rng)
                fitted.model_ = fitted._fit_model(data, config, stage)
        except KeyboardInterrupt as interrupt:
            if "run_" in vars(fitted):
                vars(interrupt).setdefault("run", fitted.run_)
            raise
        self.__dict__ = fitted.__dict__
        return self

    def _resolve_config(self) -> FitConfig:
        """Validate the parameters, and return them with their defaults filled in."""
        check_choice("preset", self.preset, self._presets)
        check_budget(self.population_size, self.generations, self.max_time)
        check_n_jobs(self.n_jobs)
        if not isinstance(self.warm_start, bool | np.bool_):
            raise ValueError(f"warm_start must be True or False; got {self.warm_start!r}.")
        if self.configure is not None and not callable(self.configure):
            raise ValueError(
                f"configure must be None or a function of a toolbox; got {self.configure!r}."
            )
        parameters = self.get_params(deep=False)
        fixed = {k: v for k, v in parameters.items() if k not in _MUTABLE_PARAMETERS}
        return FitConfig(
            self.preset,
            self.population_size,
            self.generations,
            self.configure,
            self.n_jobs,
            self.verbose,
            compute_fingerprint(type(self).__name__, fixed),
        )

    def _open_checkpoint(
        self, data: TrainingData, groups: ArrayLike | None, config: FitConfig
    ) -> CheckpointStore:
        """Return the finished work for `data`: the previous fit's, or that of `checkpoint`."""
        fingerprint = compute_fingerprint(config.fingerprint, data.features.X, data.targets, groups)
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return CheckpointStore.open(fingerprint, self.checkpoint)
        if self._checkpoint_store is None:
            raise ValueError(
                "warm_start=True requires the search state of a previous fit, which a loaded model "
                "lacks. Set warm_start=False, or resume in another process with checkpoint=<path>."
            )
        if self._checkpoint_store.fingerprint != fingerprint:
            raise ValueError(
                "warm_start=True requires the data and settings of the last fit; only generations, "
                "max_time, pool_size and combiner may change. Set warm_start=False to restart."
            )
        store = CheckpointStore.open(fingerprint, self.checkpoint)
        store.sections = dict(self._checkpoint_store.sections)
        return store

    def _get_seed(self, store: CheckpointStore) -> np.random.SeedSequence:
        """Return the root seed of the fit: the one in `store`, or else one from `random_state`."""
        section = CheckpointSection(store, "seed")
        entropy = int(as_generator(self.random_state).integers(2**63))
        entropy = section.load_state(store.fingerprint) or entropy
        section.save_state(store.fingerprint, entropy, write=False)
        with wrap_parse_errors(store.path):
            return np.random.SeedSequence(entropy)

    def adopt(self, model: Model) -> Self:
        """Make this estimator a fitted one that predicts with `model`, and has no `run_`."""
        self.model_, self.n_features_in_ = model, len(model.encoder.columns)
        if model.encoder.named:
            self.feature_names_in_ = np.array(model.column_names, dtype=object)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _get_model(self, X: Any = None) -> Model:
        """Return `model_`, after scikit-learn's checks of the fit and of the columns of `X`."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        # For an array, the check of names is needless, and costs more than a small prediction.
        is_array = isinstance(X, np.ndarray) and X.shape[1:] == (self.n_features_in_,)
        if X is not None and (self.model_.encoder.named or not is_array):
            count_rows(X)
            validate_data(self, X, skip_check_array=True, reset=False)
        return self.model_

    @property
    def encoder_(self) -> TableEncoder:
        """The encoder that converts each column of a table to numbers."""
        return self._get_model().encoder

    @property
    def inputs_(self) -> list[str]:
        """The expressions and target encodings that the model derives from the table's columns."""
        return self._get_model().inputs

    def column_names(self) -> list[str]:
        """Return the names of the columns seen in `fit`; those of an array are x0, x1 and so on."""
        return self._get_model().column_names

    def encode(self, X: Any) -> np.ndarray:
        """Return the numeric matrix that the model's networks read for `X`."""
        return self._get_model(X).encoder.transform(X)

    @property
    def _repr_html_(self) -> Callable[[], str | None]:
        """A fitted estimator's summary, or else scikit-learn's diagram."""
        # This raises AttributeError if scikit-learn is set to display text.
        diagram = super()._repr_html_
        return partial(render_rich_output, self) if self.__sklearn_is_fitted__() else diagram

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        # Without HTML in the bundle, a notebook calls `_repr_html_`.
        if self.__sklearn_is_fitted__():
            return {"text/plain": repr(self)}
        return super()._repr_mimebundle_(**options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags
