"""Encoding of tables with text, dates and missing values as numeric matrices."""

from deap_nn.tables.columns import Column, NumberColumn
from deap_nn.tables.encoder import TableEncoder
from deap_nn.tables.features import Feature

__all__ = ["Column", "Feature", "NumberColumn", "TableEncoder"]
