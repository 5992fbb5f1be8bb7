# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench bench-gpu

demo: .venv/plot.installed
	$(BIN)/python examples/demo.py

test: .venv/test.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual, in site/. The variable silences the theme's notice about a MkDocs that is not used.
docs: .venv/docs.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so it needs no network: PYTHON must have JAX with GPU support.
bench-gpu:
	$(PYTHON) -m benchmarks --gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
