# Each target makes .venv if need be, and installs the pinned versions of what it uses.
PYTHON ?= python3
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
# What the dependencies deprecate in one another at their oldest versions.
AMONG_DEPENDENCIES := -W "ignore:Passing a non-Collection iterable" \
	-W "ignore:scipy.optimize:DeprecationWarning" -W "ignore:'force_all_finite' was renamed" \
	-W "ignore:The LGBM:FutureWarning"
# These fixtures hold objects of a newer scikit-learn, which an older one cannot load.
NEWER_PICKLES := reweighted_classifier or (as_it_did and encoded) or stored_models_still_work

.PHONY: demo test test-floors lint doc smoke clean

demo: .venv/has-formulas .venv/has-inspect
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(ONE_THREAD) $(BIN)/python -m pytest -n 2

# The tests again, with the oldest version that pyproject.toml allows of each dependency.
test-floors: .venv-floors/has-test
	$(ONE_THREAD) .venv-floors/bin/python -m pytest -n 2 $(AMONG_DEPENDENCIES) -k "not ($(NEWER_PICKLES))"

lint: .venv/has-lint .venv/has-inspect .venv/has-onnx
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy skeverywhere

doc: .venv/has-doc
	$(ONE_THREAD) $(BIN)/sphinx-build -W --keep-going -b html doc doc/_build/html

# The heavy examples in their quick modes. The first three download a small model.
smoke: export MPLBACKEND = agg
smoke: .venv/has-paper .venv/has-benchmark
	$(BIN)/python examples/paper/agent_workflows.py --quick
	$(BIN)/python examples/paper/language_model.py --quick
	$(BIN)/python examples/benchmarks/one_epoch.py --quick
	$(BIN)/python examples/applications/adult_invariance.py --quick
	$(BIN)/python examples/benchmarks/evidence.py --quick

clean:
	rm -rf demo.png examples/demo.png dist doc/_build doc/auto_examples doc/generated doc/sg_execution_times.rst

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

# An empty file records that an extra of pyproject.toml is installed.
.venv/has-%: pyproject.toml .ci/constraints.txt | $(BIN)/python
	@echo "Installing the package and its '$*' extra into .venv. The first time takes a few minutes."
	@$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable ".[$*]"
	@touch $@

.venv-floors/has-test: pyproject.toml
	@echo "Installing the oldest supported versions into .venv-floors. On Linux they take 7 GB."
	$(PYTHON) -m venv .venv-floors
	grep -oE '[a-z][a-z-]*>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-floors/floors.txt
	echo 'pyparsing<3.3' >> .venv-floors/floors.txt  # Later ones warn in the oldest matplotlib.
	echo 'polars<1.26' >> .venv-floors/floors.txt  # The oldest scikit-learn cannot read later ones.
	.venv-floors/bin/python -m pip install --quiet --constraint .venv-floors/floors.txt --editable ".[test]"
	@touch $@
