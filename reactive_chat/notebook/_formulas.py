"""markdown-it rules for TeX formulas, and the allowlist of commands that MathJax may typeset."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_inline import StateInline

# MathJax also has commands that create links, set styles, load code and define macros.
_SAFE_COMMANDS = frozenset(
    """alpha beta gamma delta epsilon varepsilon zeta eta theta vartheta iota kappa lambda mu nu xi pi rho
    sigma tau upsilon phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega
    frac dfrac tfrac binom sqrt sum prod int iint iiint oint lim limsup liminf limits infty partial nabla
    sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln exp min max arg sup inf det dim gcd
    deg ker Pr Re Im mod bmod pmod operatorname times cdot div pm mp ast star circ bullet oplus otimes odot
    le leq ge geq ne neq lt gt ll gg approx sim simeq cong equiv propto perp parallel mid angle triangle
    in notin subset subseteq supset supseteq cup cap bigcup bigcap setminus emptyset varnothing
    forall exists neg not land lor wedge vee top bot therefore because implies iff to gets mapsto
    rightarrow leftarrow leftrightarrow Rightarrow Leftarrow Leftrightarrow longrightarrow Longrightarrow
    uparrow downarrow xrightarrow rightleftharpoons dots ldots cdots vdots ddots prime hbar ell dagger
    left right middle big Big bigg Bigg bigl bigr Bigl Bigr langle rangle lfloor rfloor lceil rceil
    vert Vert lvert rvert lVert rVert hat widehat bar vec dot ddot tilde widetilde overline underline
    overbrace underbrace overset underset stackrel substack boxed square checkmark quad qquad displaystyle
    text textbf textit texttt mathrm mathbf mathit mathbb mathcal mathsf mathfrak boldsymbol
    hline""".split()
)
_SAFE_ENVIRONMENT = re.compile(r"\\(?:begin|end)\{(?:[pbBvV]?matrix|cases|array|aligned|gathered|align\*?)\}")
_BLOCK_DELIMITERS = {"$$": "$$", "\\[": "\\]"}
# The lookarounds exclude escaped citations such as "\[1\]" and prices such as "$5 or $10".
_INLINE_FORMULA = re.compile(
    r"""\$\$([^$]{1,2000}+)\$\$
    |\\\[(?![\w\ ,]{1,40}\\\])((?:(?!\\\[).){1,2000}?)\\\]
    |\\\(((?:(?!\\\().){1,2000}?)\\\)
    |(?<![\w$])\$(?![\s,.;:)/])([^$`\n]{1,300}+)(?:(?<![\s\\(/*-])|(?<=\^[*-]))\$(?![\w$])""",
    re.VERBOSE | re.DOTALL,
)


def is_safe_tex(tex: str) -> bool:
    commands = _SAFE_ENVIRONMENT.sub(" ", re.sub(r"\\[\\$]", " ", tex))
    # An embedded delimiter would end the formula early, and MathJax would parse the rest unchecked.
    has_delimiter = re.search(r"\$|\\[()\[\]]", commands)
    return not has_delimiter and _SAFE_COMMANDS.issuperset(re.findall(r"\\([A-Za-z]+)", commands))


def parse_inline_formula(state: StateInline, silent: bool) -> bool:
    if not (match := _INLINE_FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("formula", "span", 0)
        token.content, token.markup = "".join(match.groups("")), "$$" if match[1] or match[2] else "$"
    state.pos = match.end()
    return True


def parse_block_formula(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a formula whose delimiters are on their own lines. A blank line ends an unclosed one."""

    def get_line(index: int) -> str:
        return state.src[state.bMarks[index] + state.tShift[index] : state.eMarks[index]].strip()

    closing = _BLOCK_DELIMITERS.get(get_line(start_line))
    if closing and not silent:
        lines = range(start_line + 1, end_line)
        stop_line = next((index for index in lines if get_line(index) in (closing, "")), end_line)
        token = state.push("formula", "span", 0)
        token.content, token.markup = "\n".join(map(get_line, range(lines.start, stop_line))), "$$"
        state.line = min(stop_line + 1, end_line)
    return bool(closing)
