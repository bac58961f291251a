"""Sphinx settings. The build needs no network."""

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

autodoc_typehints = "none"  # The docstrings give the types.
numpydoc_show_class_members = False

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "subsection_order": [
        f"../examples/{folder}" for folder in ("first_steps", "applications", "paper", "benchmarks")
    ],
    "within_subsection_order": "FileNameSortKey",
    "filename_pattern": "/plot_",  # The others need outside data, a download or a long run.
    "ignore_pattern": r"/(tables|flora_bench)\.py",  # Modules that the examples import.
    "download_all_examples": False,
    "write_computation_times": False,
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_show_copyright = False
html_show_sourcelink = False
html_sidebars = {"index": [], "getting_started": [], "faq": []}


def unlink_scikit_learn_labels(app, env, node, text):
    """Keep the text of the links that the inherited `score` makes into scikit-learn's manual."""
    return text if node["reftarget"] in ("accuracy_score", "r2_score") else None


def setup(app):
    app.connect("missing-reference", unlink_scikit_learn_labels)
