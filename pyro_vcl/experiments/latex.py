"""Tables as a LaTeX document, which pdflatex compiles whatever their text."""

import re
import unicodedata
from collections.abc import Sequence

from ..text import printable

PREAMBLE = r"""\documentclass{article}
\usepackage{array}
\usepackage[margin=15mm]{geometry}
\begin{document}
\small\raggedright
"""
LABEL_WIDTH, PAGE_LINES = 36, 50
GREEK = (
    r"\alpha \beta \gamma \delta \epsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi o \pi "
    r"\rho \varsigma \sigma \tau \upsilon \phi \chi \psi \omega A B \Gamma \Delta E Z H \Theta I K "
    r"\Lambda M N \Xi O \Pi P \Sigma T \Upsilon \Phi X \Psi \Omega"
)


def _table(characters: str, spellings: str, form: str = "{}") -> dict[str, str]:
    return dict(zip(characters, map(form.format, spellings.split()), strict=True))


SPELLINGS = {
    **_table("αβγδεζηθικλμνξοπρςστυφχψωΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣΤΥΦΧΨΩ", GREEK, "${}$"),
    **_table("±†‡×−≤≥→", r"\pm \dagger \ddagger \times - \leq \geq \to", "${}$"),
    **_table("#$%&_{}", r"\# \$ \% \& \_ \{ \}"),
    **_table("*[]", "{*} {[} {]}"),  # or the \\ that ends the row before would take them
    **_table("\\~^<>|", "backslash asciitilde asciicircum less greater bar", r"\text{}{{}}"),
    **_table("ßæÆœŒøØłŁı–—`", "ss ae AE oe OE o O l L i textendash textemdash `", r"\{}{{}}"),
    **_table('"‘’“”', r"\texttt{\char34} {}` ' {}`` ''"),
}
ACCENTS = _table(  # the combining characters
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
    "` ' ^ ~ = u . \" r H v d c",
)


def escaped(text: str) -> str:
    """`text` in ASCII. A character that LaTeX's basic fonts lack becomes its code, as [U+4E2D]."""
    spelled = "".join(map(_spelled, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"-(?=-)", "-{}", spelled)  # or two hyphens would become a dash


def _spelled(character: str) -> str:
    if character in SPELLINGS or character.isascii():
        return SPELLINGS.get(character, character)
    decomposed = unicodedata.normalize("NFD", character)
    letter, accent = decomposed[0], decomposed[1:]
    if accent in ACCENTS and (letter.isascii() or letter in SPELLINGS):
        return rf"\{ACCENTS[accent]}{{{_spelled(letter)}}}"
    plainer = unicodedata.normalize("NFKC", character)  # such as the Greek μ for the micro sign
    return escaped(plainer) if plainer != character else f"{{[}}U+{ord(character):04X}{{]}}"


def section(
    title: str, columns: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[str]
) -> str:
    """A heading, a table whose first column is text, and the notes beneath it."""
    height = 1 + max((len(escaped(row[0])) for row in rows), default=0) // LABEL_WIDTH
    layout = (r">{\raggedright}p{5.5cm}" if height > 1 else "l") + "r" * (len(columns) - 1)
    header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in (columns, *rows))
    lines = [rf"\section*{{{escaped(title)}}}"]
    rows_a_page = max(PAGE_LINES // height, 1)
    for first in range(0, len(body), rows_a_page):
        lines += [rf"\begin{{tabular}}{{{layout}}}", r"\hline", header, r"\hline"]
        lines += [*body[first : first + rows_a_page], r"\hline", r"\end{tabular}", r"\medskip", ""]
    return "\n".join([*lines, *(f"{escaped(note)}\n" for note in notes)])


def document(sections: Sequence[str]) -> str:
    return "\n".join([PREAMBLE, *sections, r"\end{document}", ""])
