"""Redraws the tutorial's pictures in docs/figures, by running the code on that page."""

import contextlib
import re
from pathlib import Path

import matplotlib

DOCS = Path(__file__).resolve().parents[1]

matplotlib.rcParams["savefig.dpi"] = 160
page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
with contextlib.chdir(DOCS / "figures"):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
