"""Turns an answer's Markdown and LaTeX into HTML that can run nothing, load nothing and style nothing."""

import re

import nh3
from markdown_it import MarkdownIt

from fastdeploy_lite.entrypoints.playground.formulas import formulas

TEXT_TAGS = (
    "a b blockquote br code em h1 h2 h3 h4 h5 h6 hr i li ol p pre s span strong table tbody td th thead tr ul"
)
MATH_TAGS = (
    "math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow mspace msqrt "
    "mstyle msub msubsup msup mtable mtd mtext mtr munder munderover"
)
MATH_ATTRIBUTES = (
    "accent accentunder columnspan depth display displaystyle form height largeop linethickness lspace "
    "mathvariant maxsize minsize movablelimits notation rspace scriptlevel stretchy symmetric voffset width"
)
# Both libraries align cells with styles. Those become inert, and answer.css acts on the few that it knows.
CELL_STYLE = re.compile(r'(<(?:td|th|mtd|mtable)\b[^<>]*) style="')

_markdown = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image").use(formulas)
_cleaner = nh3.Cleaner(
    tags={*TEXT_TAGS.split(), *MATH_TAGS.split()},
    attributes={
        **{tag: {*MATH_ATTRIBUTES.split(), "data-layout"} for tag in MATH_TAGS.split()},
        "*": set(),
        "a": {"href"},
        "ol": {"start"},
        "td": {"data-layout"},
        "th": {"data-layout"},
    },
    allowed_classes={"span": {"formula"}},
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)


def to_html(text: str) -> str:
    return _cleaner.clean(CELL_STYLE.sub(r'\1 data-layout="', _markdown.render(text)))
