"""The tree diagram of a formula."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from deap_nn.ensemble import Formula
from deap_nn.ensemble.formula import LINK_PATTERNS
from deap_nn.model.components import get_component
from deap_nn.networks.links import NUMERIC_LINKS
from deap_nn.plot.style import BLUE, GREY, LIGHT_BLUE, format_label, prepare_axes
from deap_nn.trees.programs import get_arity

_TIMES = "\N{MULTIPLICATION SIGN}"
_OPERATOR_LABELS = {
    "add": "+", "sub": "\N{MINUS SIGN}", "mul": _TIMES, "div": "\N{DIVISION SIGN}", "gt": ">",
    "minimum": "min", "maximum": "max", "and_": "and", "or_": "or", "not_": "not", "if_else": "if",
}  # fmt: skip
_VOTING_CAPTION = "n is 1 for the class that it votes for"
_MAX_LEAVES = 32
_MAX_TERMS = 24
_MAX_DEPTH = 10


@dataclass(frozen=True)
class _Node:
    label: str
    kind: Literal["function", "constant", "network", "weighted_network", "collapsed"]
    size: int
    """The number of the formula's nodes that this subtree represents."""
    children: tuple[_Node, ...] = ()

    @property
    def n_leaves(self) -> int:
        return sum(child.n_leaves for child in self.children) or 1

    @property
    def height(self) -> int:
        return max((child.height + 1 for child in self.children), default=0)


@np.errstate(all="ignore")
def formula(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a formula as a tree, with the root on the left and arguments from top to bottom.

    Nested sums are merged, and a weighted network is one leaf. The constants are those that the
    formula prints: a blend's are in the units of the scores, and other trees take z(n), which a
    caption defines. In a tree that is too large to read, a subtree shows only its node count.

    Parameters
    ----------
    model : Formula, Model or fitted estimator
    ax : matplotlib Axes, optional
    """
    source = get_component(model, Formula)
    terms = source.blend_terms()
    if terms is None and source.link in NUMERIC_LINKS:
        tree, caption = _parse_tokens(source, "z({})"), _format_scaling_caption(source)
    else:
        tree = _parse_tokens(source, "{}") if terms is None else _build_blend(source, terms)
        if link_label := LINK_PATTERNS[source.link].strip("({})"):
            tree = _Node(link_label, "function", tree.size, (tree,))
        caption = _VOTING_CAPTION if source.votes else ""
    candidates = (_prune_tree(tree, depth) for depth in range(_MAX_DEPTH, 0, -1))
    root = next(candidate for candidate in candidates if candidate.n_leaves <= _MAX_LEAVES)
    ax = prepare_axes(
        ax, (2.2 + 0.62 * root.height, 0.5 + 0.25 * root.n_leaves + 0.4 * bool(caption))
    )
    _draw_subtree(ax, root, 0, count())
    ax.set(xlim=(-0.4, root.height + 1.1), ylim=(root.n_leaves - 0.4, -0.6))
    if caption:
        ax.text(0.5, 0, caption, transform=ax.transAxes, ha="center", va="top", fontsize="small")
    ax.set_axis_off()
    return ax


def _format_scaling_caption(source: Formula) -> str:
    center, scale = source.unit_texts()
    prediction = LINK_PATTERNS[source.link].format(f"{center} + {scale} {_TIMES} tree")
    return f"prediction = {prediction}\nz(n) = (n - {center}) / {scale}".replace("- -", "+ ")


def _build_blend(source: Formula, terms: list[tuple[float, str | None]]) -> _Node:
    digits = 4 + source.extra_digits
    leaves = []
    for weight, name in terms or [(0.0, None)]:
        if name is None:
            leaves.append(_Node(f"{weight:.{digits}g}", "constant", 1))
        elif weight == 1:
            leaves.append(_Node(format_label(name), "network", 1))
        else:
            label = f"{weight:.{digits}g} {_TIMES} {format_label(name)}"
            leaves.append(_Node(label, "weighted_network", 3))
    return leaves[0] if len(leaves) == 1 else _build_parent("+", leaves)


def _parse_tokens(source: Formula, name_format: str) -> _Node:
    stack: list[_Node] = []
    for token in reversed(source.tokens):
        if isinstance(token, int):
            stack.append(_Node(name_format.format(format_label(source.names[token])), "network", 1))
        elif isinstance(token, float):
            stack.append(_Node(f"{token:.4g}", "constant", 1))
        else:
            label = (
                format_label(token) if token in source.own else _OPERATOR_LABELS.get(token, token)
            )
            children = [stack.pop() for _ in range(get_arity(token, source.own))]
            stack.append(_build_parent(label, children))
    return stack[0]


def _build_parent(label: str, children: list[_Node]) -> _Node:
    """Return a function node. A constant times a network becomes a leaf, and nested sums merge."""
    size = 1 + sum(child.size for child in children)
    labels = {child.kind: child.label for child in children}
    if label == _TIMES and labels.keys() == {"constant", "network"}:
        return _Node(f"{labels['constant']} {_TIMES} {labels['network']}", "weighted_network", size)
    if label == "+":
        sums = [(child.label == "+" and child.children) or (child,) for child in children]
        children = [term for terms in sums for term in terms]
    return _Node(label, "function", size, tuple(children))


def _prune_tree(node: _Node, max_depth: int) -> _Node:
    """Collapse the subtrees below `max_depth`, and the terms of a sum beyond `_MAX_TERMS`."""
    if node.children and not max_depth:
        return _Node(f"{node.label} ({node.size} nodes)", "collapsed", node.size)
    children = [_prune_tree(child, max_depth - 1) for child in node.children]
    if len(omitted := children[_MAX_TERMS:]) > 1:
        size = sum(child.size for child in omitted)
        children[_MAX_TERMS:] = [_Node(f"{len(omitted)} more terms", "collapsed", size)]
    return replace(node, children=tuple(children))


def _draw_subtree(ax: Axes, node: _Node, depth: int, leaf_ys: Iterator[int]) -> float:
    """Draw `node` and its descendants, with leaves at the next `leaf_ys`. Return the node's y."""
    child_ys = [_draw_subtree(ax, child, depth + 1, leaf_ys) for child in node.children]
    y = (child_ys[0] + child_ys[-1]) / 2 if child_ys else next(leaf_ys)
    t = np.linspace(0, 1, 16)
    for child_y in child_ys:
        smoothstep = y + (child_y - y) * t**2 * (3 - 2 * t)
        ax.plot(depth + t, smoothstep, color=GREY, linewidth=1, zorder=1)
    is_network = node.kind in ("network", "weighted_network")
    bbox = {
        "boxstyle": "round,pad=0.25",
        "facecolor": LIGHT_BLUE if is_network else "white",
        "edgecolor": BLUE if is_network else GREY,
        "linestyle": ":" if node.kind == "collapsed" else "-",
    }
    alignment = "center" if child_ys else "left"
    ax.text(depth, y, node.label, ha=alignment, va="center", fontsize="small", bbox=bbox)
    return y
