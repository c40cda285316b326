"""Variants of the default ensemble, in which one component is disabled or uses random search."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from deap_nn.estimators.ensemble import _EvolvedEnsemble

# The fields of `FitConfig` that each variant overrides.
VARIANTS = {
    "default": {},
    "random candidates": {"column_search": "random", "input_search": "random"},
    "no inputs": {"input_search": None},
    "no scales": {"column_search": None},
    "no radial bases": {"radial": False},
}


@contextmanager
def use_variant(name):
    """Make the ensemble estimators fit the variant `name` within this context."""
    resolve_config = _EvolvedEnsemble._resolve_config

    def resolve_variant_config(estimator):
        return replace(resolve_config(estimator), **VARIANTS[name])

    with mock.patch.object(_EvolvedEnsemble, "_resolve_config", resolve_variant_config):
        yield
