# Needs only Python 3.11 or later and make. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test lint bench pins

run: .venv/.core  ## Train the paper's 60 Mountain Cars
	$(BIN)/fedrac train mountain-cars

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv-peers/.ready  ## MAPS=folder adds Hong Kong
	$(BIN)/python benchmarks/speed.py --peers .venv-peers/bin/python $(if $(MAPS),--maps "$(MAPS)")

pins:  ## Write constraints.txt again, with today's newest versions
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedrac needs Python 3.11 or later.")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.core

# The peers have an environment of their own, and are never dependencies of fedrac.
.venv-peers/.ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	@touch $@
