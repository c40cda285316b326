"""Tree-based genetic programming for formulas and evolved inputs: operators and interpreter."""
