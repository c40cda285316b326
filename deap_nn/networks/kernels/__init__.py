"""Compiled inner loops. Data rows lie along the last axis, one per SIMD lane."""
