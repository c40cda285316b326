"""The hook through which lower layers get notebook output without importing `deap_nn.display`."""

from functools import singledispatch


@singledispatch
def render_rich_output(value: object) -> str | None:
    """Return `value` as HTML, SVG or LaTeX. `deap_nn.display` registers a renderer per class."""
    return None
