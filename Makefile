PYTHON ?= python3
VENV_DIR ?= .venv
BIN := $(VENV_DIR)/bin
VENV := $(VENV_DIR)/.ready

.PHONY: run demo test test-slow counts lint format lock screenshots bench

run: $(VENV)
	$(BIN)/gpudeck

demo: $(VENV)
	$(BIN)/gpudeck demo

test: $(VENV)
	$(BIN)/pytest -q -n auto --dist worksteal -m "not slow"

test-slow: $(VENV)
	$(BIN)/pytest -q -n auto -m slow

counts: $(VENV)
	$(BIN)/python perf/counts.py

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

screenshots: $(VENV)
	$(BIN)/python screenshots/make.py

bench: $(VENV)
	$(BIN)/python perf/bench.py

lock:
	uv pip compile pyproject.toml --universal --all-extras --group dev --python-version 3.11 \
		--no-header --no-annotate --quiet -o requirements.lock

$(VENV): requirements.lock pyproject.toml broker/gpudeck/version.py
	$(PYTHON) -m venv $(VENV_DIR)
	$(BIN)/pip install --quiet --no-deps -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@
