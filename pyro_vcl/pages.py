"""The parts of a self-contained HTML page. Each escapes the text that it is given."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest

from .text import printable

SHORT_CELL = 24  # a date or a file's name is not broken across lines
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse } td, th { padding: .2rem .8rem; text-align: right }
.text, .long { text-align: left } tr { border-bottom: 1px solid #ddd; white-space: nowrap }
.long { white-space: normal; overflow-wrap: anywhere; min-width: 12rem }
img { max-width: 100%; max-height: 44rem } figure { margin: 1.5rem 0 }
figcaption, .note { color: #555 } .preview { background: #fff3cd; padding: .6rem 1rem }
.note { overflow-wrap: anywhere } .note + .note { margin-top: -.8rem }
"""


def element(tag: str, text: object, kind: str = "") -> str:
    opening = f'{tag} class="{kind}"' if kind else tag
    return f"<{opening}>{escape(printable(text))}</{tag}>"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    def line(tag: str, row: Sequence[object]) -> str:
        kinds = ["long" if len(str(cell)) > SHORT_CELL else "text" for cell in row[:text_columns]]
        cells = (element(tag, *pair) for pair in zip_longest(row, kinds, fillvalue=""))
        return f"<tr>{''.join(cells)}</tr>"

    return "\n".join(["<table>", line("th", columns), *(line("td", r) for r in rows), "</table>"])


def picture(png: bytes, inches: float, caption: str) -> str:
    return (
        f'<figure><img alt="{escape(printable(caption))}" width="{inches * 100:.0f}" '
        f'src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        f"{element('figcaption', caption)}</figure>"
    )


def page(title: str, parts: Iterable[str]) -> str:
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{element('title', title)}<style>{STYLE}</style>",
    ]
    return "\n".join([*head, *parts, "</html>\n"])
