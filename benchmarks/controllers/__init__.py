"""The tasks, the run monitor and the baselines of benchmarks/control.py."""
