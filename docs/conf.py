"""Sphinx's settings. In the repository's root, `sphinx-build -c docs -W . build/manual` builds it.

The root is Sphinx's source folder, so that links between docs/ and notebooks/ are the same on the
site as in the repository. The build needs no network.
"""

from click.testing import CliRunner
from docutils import nodes
from latex2mathml.converter import convert
from pyro_vcl_cli.main import main

import pyro_vcl

project = "pyro-vcl"
release = pyro_vcl.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/**", "CHANGELOG.md"]
exclude_patterns = [".*", "**/.*", "build", "runs"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks are stored with their outputs
highlight_language = "text"

default_role = "code"  # docstrings put code in single backticks
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"  # `Args:` says what each argument takes
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
add_module_names = False
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["site/manual.css"]
html_css_files = ["manual.css"]
html_extra_path = ["site/index.html"]
html_math_renderer = "mathml"  # browsers draw it themselves, while MathJax would be downloaded
html_copy_source = False
html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"

HELP_MARKER = "<!-- The build puts each command's help here. -->"


def command_help(name):
    """A Markdown section with what `pyro-vcl NAME --help` prints."""
    result = CliRunner().invoke(
        main, [name, "--help"], prog_name=project, terminal_width=88, catch_exceptions=False
    )
    return f"## {name}\n\n```text\n{result.stdout}```\n"


def insert_help(app, page, source):
    if HELP_MARKER in source[0]:
        source[0] = source[0].replace(HELP_MARKER, "\n".join(map(command_help, main.commands)))


def keep_spreads_on_one_line(app, page, source):
    source[0] = source[0].replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")


def inline_math(writer, node):
    writer.body.append(convert(node.astext()))
    raise nodes.SkipNode


def block_math(writer, node):
    writer.body.append(convert(node.astext(), display="block"))
    raise nodes.SkipNode


def skip_metadata_routing(app, what, name, member, skip, options):
    """Leave out the `set_*_request` methods that scikit-learn generates and documents."""
    return True if name.startswith("set_") and name.endswith("_request") else None


def keep_colons(app, what, name, member, options, lines):
    """Napoleon takes what precedes a colon for an attribute's type, so give it an empty one."""
    if what in ("attribute", "property") and lines and lines[0]:
        lines[0] = f": {lines[0]}"


def setup(app):
    app.add_html_math_renderer("mathml", (inline_math, None), (block_math, None))
    app.connect("source-read", insert_help)
    app.connect("source-read", keep_spreads_on_one_line)
    app.connect("autodoc-skip-member", skip_metadata_routing)
    app.connect("autodoc-process-docstring", keep_colons, priority=400)  # before napoleon
