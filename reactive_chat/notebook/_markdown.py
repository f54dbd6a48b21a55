"""Renders untrusted Markdown to HTML that is safe to embed in a notebook's Markdown output.

The front end parses the output again, first as Markdown and then with MathJax. So the HTML is a single line,
which Markdown treats as one raw block, and every character that either parser interprets is escaped.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

from reactive_chat._internal.extras import MissingExtraError, import_extra
from reactive_chat.notebook._formulas import is_safe_tex, parse_block_formula, parse_inline_formula

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

_MAX_NESTING = 32
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# JupyterLab uses "@@1@@" as a formula placeholder, and some parsers read "{" as the start of attributes.
_SPECIAL = re.compile(r"""[<>&"\[\]`*~|$\\{@\n\t]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.""")
_URL_AFTER_SCHEME = re.compile(r"""://(?:[^\s()<>\[\]`|"]|\([^\s()<>]{0,200}\)){1,2000}(?<![.,:;!?*_~'])""")
_CODE_STYLE = "margin:0.6em 0;padding:0.6em 0.8em;border-radius:4px;background:rgba(128,128,128,0.12)"


def render_markdown(text: str) -> str:
    """Return `text` as one HTML element. Without markdown-it-py, the element holds the Markdown source."""
    try:
        parser = _create_parser()
    except MissingExtraError as error:
        hint = escape_html(error.message)
        return f'<div style="white-space:pre-wrap" title="{hint}">{escape_text(text)}</div>'
    tokens = parser.parse(_replace_unprintable(text))
    for parent, token in pairwise(tokens):
        link_depth = 0
        for child in token.children or ():
            link_depth += child.nesting if child.tag == "a" else 0
            if child.type == "image" and link_depth:  # Links cannot nest, so only the alt text remains.
                child.type = "text"
            elif child.type == "text" and parent.tag in ("th", "td"):  # A cell has no other line break.
                child.content = re.sub("<br ?/?>", "\n", child.content)
    return f"<div>{parser.renderer.render(tokens, parser.options, {})}</div>".replace("\n", " ")


def render_code_block(code: str) -> str:
    """The language is omitted, so that the front end does not run a renderer such as Mermaid on `code`."""
    content = escape_html(code.removesuffix("\n"))
    return f'<pre style="{_CODE_STYLE}"><code style="background:none;padding:0">{content}</code></pre>'


def escape_html(text: str) -> str:
    """Escape `text` for an attribute, a `<code>` element or a formula."""
    return _SPECIAL.sub(lambda match: f"&#{ord(match[0])};", _replace_unprintable(text))


def escape_text(text: str) -> str:
    """Escape `text` for an element that MathJax scans. MathJax matches no delimiters across tags."""
    return re.sub("&#(?:36|92);", r"<span>\g<0></span>", escape_html(text))


def _replace_unprintable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n").replace("\r", "\n"))


@cache
def _create_parser() -> MarkdownIt:
    import_extra("markdown_it", "notebook")
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import paragraph

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            return url.lower().startswith(("http://", "https://", "mailto:"))

    # The parser discards reference definitions and blocks nested beyond maxNesting. Both must stay visible.
    parser = Parser("js-default", {"html": False, "maxNesting": _MAX_NESTING + 2}).disable("reference")
    parser.block.ruler.before(
        "table", "nesting_limit", lambda state, *args: state.level >= _MAX_NESTING and paragraph(state, *args)
    )
    parser.block.ruler.before("fence", "formula", parse_block_formula, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "formula", parse_inline_formula)
    parser.inline.ruler.before("escape", "bare_url", _parse_bare_url)
    for token_type in _RENDERERS:
        parser.add_render_rule(token_type, _render_token)
    return parser


def _parse_bare_url(state: StateInline, silent: bool) -> bool:
    """The text rule stops at the colon, so the scheme is already in `state.pending`."""
    match = _URL_AFTER_SCHEME.match(state.src, state.pos, state.posMax)
    if silent or state.linkLevel or not match or not (scheme := re.search("https?$", state.pending[-5:])):
        return False
    state.pending, state.pos = state.pending.removesuffix(scheme[0]), match.end()
    state.push("bare_url", "a", 0).content = scheme[0] + match[0]
    return True


def _render_token(_renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    return _RENDERERS[tokens[index].type](tokens[index])


def _render_link_tag(url: object) -> str:
    return f'<a href="{escape_html(str(url))}" target="_blank" rel="noopener noreferrer">' if url else "<a>"


def _render_image(token: Token) -> str:
    """An image becomes a link, so that displaying it sends no request."""
    url = token.attrs["src"]
    return f"{_render_link_tag(url)}{escape_text(f'Image: {token.content or url}')}</a>"


def _render_formula(token: Token) -> str:
    if not is_safe_tex(token.content):
        return f"<code>{escape_html(token.content)}</code>"
    source = f"$${token.content}$$" if token.markup == "$$" else f"\\({token.content}\\)"
    return f"<span>{escape_html(source)}</span>"


# Every token type that carries text from the model. The default renderer writes only fixed tags for the rest.
_RENDERERS: dict[str, Callable[[Token], str]] = {
    "text": lambda token: escape_text(token.content).replace("&#10;", "<br>"),
    "code_inline": lambda token: f"<code>{escape_html(token.content)}</code>",
    "code_block": lambda token: render_code_block(token.content),
    "fence": lambda token: render_code_block(token.content),
    "link_open": lambda token: _render_link_tag(token.attrs["href"]),
    "bare_url": lambda token: f"{_render_link_tag(token.content)}{escape_text(token.content)}</a>",
    "image": _render_image,
    "formula": _render_formula,
}
