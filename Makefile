# Needs only Python 3.11 or later and make. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# What `make lowest` runs: the whole job, the readers, and a little of each extra.
TESTS ?= tests/test_whole_job.py tests/config tests/population tests/models tests/study/test_tuning.py \
	tests/privacy/test_protocol.py tests/privacy/test_differential.py \
	tests/envs/test_robots.py tests/envs/driving/test_env.py \
	tests/backends/on_dask/test_registrations.py tests/backends/sites/test_released_run.py

.PHONY: run test lint lowest bench pins

run: .venv/.core  ## Train the paper's 60 Mountain Cars, with its method and then with ours
	$(BIN)/fedrac train mountain-cars
	$(BIN)/fedrac train mountain-cars --set preset=fleet

test: .venv/.dev
	$(BIN)/$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lowest: .venv-lowest/.ready  ## Test with the oldest versions that pyproject.toml allows
	.venv-lowest/bin/$(PYTEST) $(TESTS)

bench: .venv/.dev .venv-peers/.ready  ## MAPS=folder adds Hong Kong
	$(BIN)/python benchmarks/speed.py --peers .venv-peers/bin/python $(if $(MAPS),--maps "$(MAPS)")

pins:  ## Write constraints.txt again, with today's newest versions but for those that it excludes
	$(BIN)/python -m pip install --quiet uv
	grep '^[a-z0-9-]*!=' constraints.txt > .venv/excluded.txt || true
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--constraint .venv/excluded.txt --no-header --no-annotate > .venv/pinned.txt
	cat .venv/excluded.txt .venv/pinned.txt > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedrac needs Python 3.11 or later.")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.core

.venv-lowest/.ready: pyproject.toml .ci/lower_bounds.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/lower_bounds.py > .venv-lowest/bounds.txt
	.venv-lowest/bin/python $(INSTALL) --no-compile --constraint .venv-lowest/bounds.txt --editable '.[test]'
	@touch $@

# The peers have an environment of their own, and are never dependencies of fedrac.
.venv-peers/.ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	@touch $@
