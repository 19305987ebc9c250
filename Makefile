PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test quick lint docs

demo: $(VENV)/.installed ## Train a small model on Python's standard library, from scratch
	rm -rf maxdata_output/demo
	$(BIN)/python -m maxdata.train base.yml run_name=demo

test: $(VENV)/.installed-dev ## All tests
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

quick: $(VENV)/.installed-dev ## The tests that start no training job
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed ## Write the key reference from the schema
	$(BIN)/python -m maxdata.config.reference > docs/keys.md

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]'
	touch $@
