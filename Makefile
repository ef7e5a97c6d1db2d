# Needs only Python 3.11 or later and make. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
# Many tests wait for other processes, so even two cores have work for three.
PYTEST := pytest --numprocesses 3 --dist worksteal
# What `make lowest` runs: the whole job, the readers, and a little of each extra.
TESTS ?= tests/test_whole_job.py tests/config tests/population tests/models tests/study/test_tuning.py \
	tests/privacy/test_protocol.py tests/privacy/test_differential.py \
	tests/envs/test_robots.py tests/envs/driving/test_env.py tests/logs/test_reading.py \
	tests/backends/on_dask/test_registrations.py tests/sites/test_released_run.py

# What `make newest` runs: all that has to do with the sites' sockets, signals and processes.
SITE_TESTS ?= $(patsubst %,tests/sites/test_%.py,faults fleet guards machines networks real_sites)
NEWEST := 3.15
FLOWER := flwr==1.42.0
# For the tests, with what they import. gymnax pins gymnasium<1.4, and Flax would bring much else.
WITHOUT_DEPS := gymnax==1.1.0 seaborn==0.13.2 flax==0.12.8 treescope==0.1.11 \
	equinox==0.13.8 jaxtyping==0.3.11 wadler-lindig==0.1.8

.PHONY: run test docs lint lowest newest flower bench pins

run: .venv/.core  ## Train one policy for 60 unlike Mountain Cars
	$(BIN)/fedrac train unlike-cars

test: .venv/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/$(PYTEST)

docs: .venv/.dev  ## Write the reference, and build the manual as build/docs/index.html
	$(BIN)/python docs/write_reference.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --nitpicky --fresh-env docs build/docs

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lowest: .venv-lowest/.ready  ## Test with the oldest versions that pyproject.toml allows
	PYTHONDONTWRITEBYTECODE= .venv-lowest/bin/$(PYTEST) $(TESTS)

newest: .venv-newest/.ready  ## Test real sites on the newest Python
	PYTHONDONTWRITEBYTECODE= .venv-newest/bin/$(PYTEST) $(SITE_TESTS) -k "not 100_sites"

flower: .venv/.dev .venv-flower/.ready  ## Test the Flower app on a real federation
	$(BIN)/pytest -m flower tests/backends/test_flower.py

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
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[onnx]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python $(INSTALL) --no-deps $(WITHOUT_DEPS)
	@touch $@ .venv/.core

.venv-lowest/.ready: pyproject.toml .ci/lower_bounds.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/lower_bounds.py > .venv-lowest/bounds.txt
	.venv-lowest/bin/python $(INSTALL) --no-compile --constraint .venv-lowest/bounds.txt --editable '.[test]'
	@touch $@

.venv-newest/.ready: pyproject.toml constraints.txt
	rm -rf .venv-newest
	if command -v python$(NEWEST); then python$(NEWEST) -m venv .venv-newest; else \
		micromamba create --quiet --yes --prefix "$$PWD/.venv-newest" --override-channels \
		--channel conda-forge python=$(NEWEST) pip; fi
	.venv-newest/bin/python $(INSTALL) --no-compile --constraint constraints.txt \
		--editable '.[sites]' hypothesis pytest pytest-xdist
	@touch $@

# Flower's own pins rule out most of constraints.txt.
.venv-flower/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-flower
	grep -E '^(gymnasium|jax|jaxlib|ml-dtypes|numpy|optax|scipy)[=!]' constraints.txt > .venv-flower/pins.txt
	.venv-flower/bin/python $(INSTALL) --no-compile --constraint .venv-flower/pins.txt \
		--editable '.[sites]' $(FLOWER)
	@touch $@

# The peers have an environment of their own, and are never dependencies of fedrac.
.venv-peers/.ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	@touch $@
