# Every target installs its dependencies into a virtual environment inside the checkout.
PYTHON ?= python$(shell cat .python-version)
# The Airflow release to run on, such as 3.3. By default, the newest.
AIRFLOW ?=
# LOWEST=1 runs on the lowest allowed version of Airflow and of each other direct dependency.
LOWEST ?=
# Which tests to run, as a pytest marker expression. TESTS= runs them all.
TESTS ?= not slow and not long
# Additional arguments for the target's command.
ARGS ?=

ifneq ($(and $(LOWEST),$(AIRFLOW)),)
$(error LOWEST and AIRFLOW are mutually exclusive, because LOWEST selects the Airflow release)
endif

VENV := .venv$(if $(AIRFLOW),-$(AIRFLOW))$(if $(LOWEST),-lowest)
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --editable . \
	$(if $(AIRFLOW),'apache-airflow==$(AIRFLOW).*')
# Without --upgrade, uv keeps any installed version that is allowed, even after a bound was lowered.
INSTALL_LOWEST := $(INSTALL) --resolution lowest-direct --upgrade

# Without bytecode, each Airflow process takes several times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo demo-ui test lint chaos bench smoke clean
.PRECIOUS: $(VENV)/.group-%

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-8s  %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.installed ## Run the invoice Dag against the emulator
	@$(BIN)/python -m airflow_provider_sai.demo $(ARGS)

demo-ui: $(VENV)/.installed ## Start a local Airflow with the example Dags and the emulator
	@$(BIN)/python -m airflow_provider_sai.demo --ui $(ARGS)

# Three workers even on two cores, since the tests on real components are mostly idle.
test: $(VENV)/.group-dev ## Run the tests
	$(if $(LOWEST),$(BIN)/python -m tests.lower_bounds)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup -m '$(TESTS)' $(ARGS)

lint: $(VENV)/.group-dev ## Check style, formatting and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos: $(VENV)/.group-dev $(VENV)/.group-chaos ## Kill components at random under load, then audit the turns
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(VENV)/.group-dev $(VENV)/.group-bench ## Benchmark the provider against its alternatives
	$(BIN)/python -m benchmarks $(ARGS)

smoke: $(VENV)/.installed ## Check the API's unconfirmed behaviour with a real key
	@$(BIN)/python -m airflow_provider_sai.smoke $(ARGS)

clean: ## Remove the virtual environments and build output
	rm -rf .venv .venv-* build dist

$(BIN)/uv:
	@command -v $(PYTHON) > /dev/null || { echo "$(PYTHON) was not found. Set its path with: make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-cache-dir uv

# By default, uv caches its downloads in the home directory.
export UV_CACHE_DIR ?= $(CURDIR)/.uv_cache

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(if $(LOWEST),$(INSTALL_LOWEST),$(INSTALL))
	@touch $@

# A separate install keeps the versions from .installed, so the tools are the latest even with LOWEST.
$(VENV)/.group-%: $(VENV)/.installed
	$(INSTALL) --group $*
	@touch $@
