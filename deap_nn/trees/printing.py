"""Formatting a tree as infix text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from deap_nn.trees.programs import Token, UserFunction, get_arity

_SUM, _PRODUCT, _ATOM = range(3)

# Each function's pattern, its precedence, and the precedence below which each argument needs
# parentheses.
_PATTERNS = {
    "add": ("{} + {}", _SUM, (_SUM, _SUM)),
    "sub": ("{} - {}", _SUM, (_SUM, _PRODUCT)),
    "mul": ("{} * {}", _PRODUCT, (_PRODUCT, _PRODUCT)),
    "div": ("{} / {}", _PRODUCT, (_PRODUCT, _ATOM)),
    "ratio": ("{} / sqrt(1 + {}^2)", _PRODUCT, (_PRODUCT, _ATOM)),
    "minimum": ("min({}, {})", _ATOM, (_SUM, _SUM)),
    "maximum": ("max({}, {})", _ATOM, (_SUM, _SUM)),
    "gt": ("({} > {})", _ATOM, (_SUM, _SUM)),
    "and_": ("({} > 0 and {} > 0)", _ATOM, (_SUM, _SUM)),
    "or_": ("({} > 0 or {} > 0)", _ATOM, (_SUM, _SUM)),
    "not_": ("(not {} > 0)", _ATOM, (_SUM,)),
    "sqrt": ("sqrt(|{}|)", _ATOM, (_SUM,)),
    "log": ("log(1 + |{}|)", _ATOM, (_SUM,)),
    "if_else": ("({1} if {0} > 0 else {2})", _ATOM, (_SUM, _SUM, _SUM)),
}


class _Text(NamedTuple):
    text: str
    precedence: int


def quote_name(name: str) -> str:
    """Return a column's name, in backticks unless it is an identifier."""
    return name if name.isidentifier() else f"`{name.replace('`', '``')}`"


def format_sum(terms: Sequence[tuple[float, str | None]], digits: int = 4) -> str:
    """Return a sum of (weight, name) terms. A term with no name is a constant."""
    return " + ".join(_format_term(*term, digits) for term in terms) or "0"


def _format_term(weight: float, name: str | None, digits: int) -> str:
    if name is None:
        return f"{weight:.{digits}g}"
    return name if weight == 1 else f"{weight:.{digits}g} * {name}"


def format_tree(
    tokens: Sequence[Token],
    names: Sequence[str] | Mapping[int, str],
    user_functions: Mapping[str, UserFunction],
) -> str:
    """Return a tree in infix notation, with a minimum of parentheses."""
    stack: list[_Text] = []
    for token in reversed(tokens):
        if isinstance(token, int):
            stack.append(_Text(names[token], _ATOM))
        elif isinstance(token, float):
            stack.append(_Text(f"{token:.4g}", _PRODUCT if token < 0 else _ATOM))
        else:
            arity = get_arity(token, user_functions)
            call = (token + "(" + ", ".join(["{}"] * arity) + ")", _ATOM, (_SUM,) * arity)
            pattern, precedence, min_precedences = (
                call if token in user_functions else _PATTERNS.get(token, call)
            )
            arguments = [stack.pop() for _ in min_precedences]
            texts = [
                argument.text if argument.precedence >= minimum else f"({argument.text})"
                for argument, minimum in zip(arguments, min_precedences, strict=True)
            ]
            stack.append(_Text(pattern.format(*texts), precedence))
    return stack[0].text
