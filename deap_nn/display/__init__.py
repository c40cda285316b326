"""Rich notebook output. Importing this package registers renderers with `render_rich_output`."""

from deap_nn.display import notebook  # noqa: F401
