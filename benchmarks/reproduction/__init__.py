"""The experiments of both papers, and the report on them. `reproduce.py` runs them."""
