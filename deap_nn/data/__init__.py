"""Resampling and statistical comparison of rows, which all methods share."""
