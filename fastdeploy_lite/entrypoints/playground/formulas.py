"""A markdown-it plugin that finds LaTeX as models write it, and renders it as MathML.

The stock plugins read either `$ x $` and "$5 and $ 10" as formulas, or neither, and miss most uses of `\\[`.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from math_core import LatexError, LatexToMathML

LONGEST_FORMULA = 4000
DISPLAY_MARK = re.compile(r"\$\$|(?<!\\)\\[][]")
FORMULA = re.compile(
    r"""
      \$\$ (?P<dollars> (?:\\.|[^\\$`]){1,N}? ) \$\$ (?!\$)
    | \\\[ (?P<brackets> (?:\\[^\[]|[^\\`]){1,N}? ) \\\]
    | \\\( (?P<parentheses> (?:\\[^(]|[^\\`]){1,N}? ) \\\)
      # A single dollar may be a price or a shell variable. A formula has a space inside both, or neither.
    | (?<![\d$]) \$ (?!\s) (?P<tight> (?:\\.|[^\\$`\n]){1,N} )
      (?<![\s(]) (?<![\s*]\*) \$ (?![\dA-Z])  # after ` **` or `(`, it would be opening another
    | (?<![\d$]) (?<!\d\ ) \$\  (?P<spaced> (?:\\.|[^\\$`\n]){1,N} ) \ \$ (?!\ ?\d)
    """.replace(",N}", f",{LONGEST_FORMULA}}}"),
    re.VERBOSE | re.DOTALL,
)
DISPLAYED = ("dollars", "brackets")

_converter = LatexToMathML(allow_unreliable_rendering=True, fancy_error=False)


def _repaired(latex: str) -> str:
    """What models write and the converter would refuse, or misread."""
    latex = re.sub(r"(?<!\\)%", r"\\%", latex).replace("√", r"\surd ")
    latex = re.sub(r"\\tag(\{[^{}]*\})", r"\\qquad(\\text\1)", latex)
    latex = re.sub(r"(\\\\)\[[\d.]+[a-z]{2}\]", r"\1", latex)  # the gap after a row
    if r"\\" in latex and r"\begin" not in latex:
        lines = "aligned" if "&" in latex else "gathered"
        return rf"\begin{{{lines}}}{latex}\end{{{lines}}}"
    return latex


@lru_cache(maxsize=1024)  # a growing answer is rendered many times
def _html(source: str) -> str:
    found = FORMULA.fullmatch(source)
    assert found and found.lastgroup
    displayed = found.lastgroup in DISPLAYED
    try:
        html = _converter.convert_with_local_state(_repaired(found[found.lastgroup]), displaystyle=displayed)
    except LatexError:
        html = f"<code>{escape(source)}</code>"
    return f'<span class="formula">{html}</span>' if displayed else html


def _within_a_line(state: StateInline, silent: bool) -> bool:
    found = FORMULA.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        state.push("formula", "", 0).content = found[0]
    state.pos = found.end()
    return True


def _on_its_own_lines(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Otherwise a formula's line such as `- b` or `=` would be read as a list or a heading."""
    lines = (state.src[state.bMarks[n] + state.tShift[n] : state.eMarks[n]] for n in range(first, end))
    source, last = next(lines).rstrip(), first
    if not source.startswith(("$$", r"\[")) or state.is_code_block(first):
        return False
    while not DISPLAY_MARK.search(source, 2) and len(source) < LONGEST_FORMULA and last + 1 < end:
        source, last = f"{source}\n{next(lines).rstrip()}", last + 1
    found = FORMULA.match(source)
    if not found or found[0] != source:
        return False
    if not silent:
        state.push("formula", "", 0).content = source
        state.line = last + 1
    return True


def _render(_: object, tokens: Sequence[Token], index: int, *__: object) -> str:
    return _html(tokens[index].content)


def formulas(markdown: MarkdownIt) -> None:
    markdown.inline.ruler.before("escape", "formula", _within_a_line)
    markdown.block.ruler.before("table", "formula", _on_its_own_lines, {"alt": ["paragraph", "blockquote"]})
    markdown.add_render_rule("formula", _render)
