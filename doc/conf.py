"""Sphinx settings. Neither building the site nor reading it needs a network."""

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import skeverywhere

project = "skeverywhere"
release = skeverywhere.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]
templates_path = ["_templates"]
exclude_patterns = ["_build", "_templates"]
default_role = "literal"
smartquotes = False  # Docstrings quote the values of parameters.
toc_object_entries_show_parents = "hide"

autodoc_typehints = "none"  # The docstrings give the types.
numpydoc_show_class_members = False

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "subsection_order": [
        f"../examples/{folder}" for folder in ("first_steps", "applications", "paper", "benchmarks")
    ],
    "within_subsection_order": "FileNameSortKey",
    "filename_pattern": "/(plot_|demo)",  # The others need outside data, a download or a long run.
    # Modules that the examples import.
    "ignore_pattern": r"/(tables|functions|timing|speed_hard|speed_threads|flora_bench)\.py",
    "download_all_examples": False,
    "write_computation_times": False,
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["custom.css"]
html_math_renderer = "mathml"
html_show_copyright = False
html_show_sourcelink = False
html_sidebars = {page: [] for page in ("index", "install", "getting_started", "faq", "whats_new")}


def write_mathml(translator, node):
    """Write a formula as MathML, which browsers draw themselves. MathJax would be a download."""
    translator.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def unlink_scikit_learn_labels(app, env, node, text):
    """Keep the text of the links that the inherited `score` makes into scikit-learn's manual."""
    return text if node["reftarget"] in ("accuracy_score", "r2_score") else None


def setup(app):
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    app.connect("missing-reference", unlink_scikit_learn_labels)
