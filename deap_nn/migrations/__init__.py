"""Conversion of the records of earlier file formats, and the prediction rules of their models.

Other packages pass a model's `legacy` objects through without reading their fields. `evolution`
also handles a migrated checkpoint: it infers the classes of its individuals and re-evaluates them.
"""
