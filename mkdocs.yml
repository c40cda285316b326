site_name: deap_nn
theme: readthedocs
nav:
  - Start here: index.md
  - Fitting tables:
      - estimators.md
      - explaining.md
      - tables.md
      - inputs.md
  - Evolutionary algorithms:
      - toolboxes.md
      - evolve.md
      - compare.md
      - noise.md
      - hybrid.md
      - control.md
  - Working with models and runs:
      - plots.md
      - Long runs: long-runs.md
      - export.md
      - extending.md
  - How it works:
      - data-flow.md
      - methods.md
  - Benchmarks:
      - benchmarks/tables.md
      - benchmarks/evolution.md
      - benchmarks/papers.md
      - benchmarks/hybrid.md
      - benchmarks/losses.md
      - benchmarks/special-cases.md
      - benchmarks/control.md
      - benchmarks/deap-examples.md
      - benchmarks/speed.md
      - benchmarks/trees.md
  - Reference:
      - glossary.md
      - api.md
      - file-format.md
      - architecture.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
