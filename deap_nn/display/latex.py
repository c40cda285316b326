"""LaTeX that does not require SymPy: escaped names, and the one-line form of a formula."""

import re
import textwrap
from dataclasses import replace

from deap_nn.ensemble import Formula

# These replacements are for math mode, because MathJax does not parse commands inside \text.
_ESCAPES = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\backslash ",
    "^": r"\hat{\ }",
    "~": r"{\sim}",
    "<": "{<}",
    ">": "{>}",
    "|": "{|}",
}
# Matches a member placeholder, a number in scientific notation, a sequence of words, or "*".
_TOKEN = re.compile(r"@(\d+)|([\d.]+)e([-+]\d+)|([^\W\d]\w*(?: [^\W\d]\w*)*)|\*")
_LINE_WIDTH = 72


def format_name(name: str) -> str:
    """Return `name` as upright text, or a name such as x1 or n12 as a letter with a subscript."""
    if match := re.fullmatch(r"([a-z])([0-9]*)", name):
        return f"{match[1]}_{{{match[2]}}}" if match[2] else name
    line = " ".join("".join(char if char.isprintable() else " " for char in name).split())
    parts = re.split(f"([{re.escape(''.join(_ESCAPES))}])", line)
    return "{" + "".join(_ESCAPES.get(part, rf"\text{{{part}}}") for part in parts if part) + "}"


def format_aligned(lines: list[str]) -> str:
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def format_formula(formula: Formula) -> str:
    """Return `str(formula)`, typeset and wrapped."""
    # Placeholders replace the member names, so that no name is parsed as syntax.
    text = str(replace(formula, names=tuple(f"@{i}" for i in range(len(formula.names)))))
    # No-break spaces restrict line breaks to before "+" or "-", and to between words.
    text = re.sub(r"(?<=[-+*/>]) | (?=[*/>])", "\xa0", text)
    lines = textwrap.wrap(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = [_TOKEN.sub(lambda match: _format_token(match, formula), line) for line in lines]
    return format_aligned(["& " + line.replace("\xa0", " ") for line in lines])


def _format_token(match: re.Match[str], formula: Formula) -> str:
    member, mantissa, exponent, words = match.groups()
    if member:
        return format_name(formula.names[int(member)])
    if mantissa:
        return rf"{mantissa} \cdot 10^{{{int(exponent)}}}"
    if not words:
        return r"\cdot"
    before, after = match.string[: match.start()], match.string[match.end() :]
    return r"\ " * before.endswith(" ") + format_name(words) + r"\ " * after.startswith(" ")
