PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
UV_VENV = $(VENV)-uv
STACKS ?= oldest colab kaggle newest

.PHONY: demo test lint examples installs compat

demo: $(VENV)/.base
	$(BIN)/tpufit demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

examples: $(VENV)/.notebooks
	$(BIN)/python scripts/examples.py

# Both install tpufit outside the checkout and run the main job; compat adds the core tests.
installs: $(STACKS:%=install-%) install-git
compat: $(STACKS:%=compat-%)

install-%: $(UV_VENV)/bin/uv
	$(UV_VENV)/bin/python scripts/stacks.py $*

compat-%: $(UV_VENV)/bin/uv
	$(UV_VENV)/bin/python scripts/stacks.py $* --tests

$(UV_VENV)/bin/uv:
	$(PYTHON) -m venv $(UV_VENV)
	$(UV_VENV)/bin/pip install --quiet uv

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev,tpu]"
	touch $@

$(VENV)/.notebooks: $(VENV)/.dev
	$(BIN)/pip install --quiet ipykernel nbclient
	touch $@
