# Each target installs what it needs, and this checkout as it is now, into a virtual environment.
#
#   PYTHON=python3.13 VENV=.venv-3.13   another interpreter, in a folder of its own
#   ARGS="-k fork"                      more arguments for pytest, the demo or the benchmarks
#   CUDA=12                             the CUDA release, in place of the driver's

PYTHON ?= python3
VENV ?= .venv
ARGS ?=

# 12 or 13, and empty where there is no NVIDIA driver.
CUDA ?= $(shell $(PYTHON) .ci/driver_release.py 2>/dev/null)
DRIVER_EXTRA = $(addprefix cu,$(CUDA))
# The compiler's tests need NVRTC, which works without a driver.
NVRTC_EXTRA = cu$(or $(CUDA),13)

BIN = $(VENV)/bin
FRAMEWORKS = $(VENV)-frameworks/bin/python
INSTALL = PYTHON="$(PYTHON)" .ci/install
PARALLEL = -n auto --maxprocesses 8 --dist worksteal
TEST_EXTRAS = test dask nvtx $(NVRTC_EXTRA)
NATIVE = $(shell find actors services benchmarks examples tests -type f \( -name '*.cpp' \
	-o -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -path 'services/*/include/*' \))

.PHONY: help develop demo test coverage test-simulated test-two-cards test-oldest test-frameworks \
	lint format bench check-wheel sanitize sanitize-thread sanitize-address
# The targets share an environment, and each reinstalls into it.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

develop: ## Install into .venv-dev so that edits to Python are live; run again after a C++ edit
	@EDITABLE=1 $(INSTALL) $(VENV)-dev lint $(TEST_EXTRAS)

demo: ## Run examples/graph_distances.py, on the GPU if there is one
	@$(INSTALL) $(VENV) $(DRIVER_EXTRA)
	$(BIN)/python examples/graph_distances.py $(ARGS)

test: ## Run the tests that need no framework
	@$(INSTALL) $(VENV) $(TEST_EXTRAS)
	$(BIN)/python -m pytest $(PARALLEL) -m "not frameworks" --ignore tests/frameworks $(ARGS)

# The variable starts coverage before pytest's plugin imports gpuactors. tests/conftest.py keeps it
# from the tests' own subprocesses, where it would cost the most time.
coverage: ## The same, and report the lines that pytest's own processes ran
	@$(INSTALL) $(VENV) coverage $(TEST_EXTRAS)
	@$(BIN)/coverage erase
	COVERAGE_PROCESS_START=pyproject.toml \
		$(BIN)/python -m pytest $(PARALLEL) -m "not frameworks" --ignore tests/frameworks $(ARGS)
	@$(BIN)/coverage combine -q
	$(BIN)/coverage report

test-simulated: ## Run the GPU tests on three simulated cards; needs no GPU
	@$(INSTALL) $(VENV) $(TEST_EXTRAS)
	$(BIN)/python tests/simulated/run.py $(BIN)/python -m pytest $(PARALLEL) \
		-m "gpu and not frameworks" --ignore tests/frameworks $(ARGS)

test-two-cards: ## Run the GPU tests on one real card, shown as two
	@$(INSTALL) $(VENV) $(TEST_EXTRAS)
	$(BIN)/python tests/simulated/two_cards.py $(PARALLEL) $(ARGS)

# The tests that lean most on a dependency.
OLDEST_TESTS = tests/compile tests/released tests/actors/test_async.py tests/gpu/test_arguments.py \
	tests/gpu/test_buffers.py tests/cluster/test_cluster_jobs.py tests/pool/test_dask.py tests/pool/test_map.py \
	tests/supervision/test_pickling.py tests/test_trace.py

test-oldest: ## Test under CUDA 12, with each dependency at its lowest declared version
	@$(INSTALL) $(VENV)
	.ci/test-oldest $(VENV) $(PARALLEL) -m "not frameworks" $(OLDEST_TESTS) $(ARGS)

# With no driver, a few also run on simulated cards, whose build needs the cuda.h of cudart's wheel.
test-frameworks: ## Run the tests with PyTorch and JAX, in an environment of their own
	@$(INSTALL) $(VENV)-frameworks test frameworks $(DRIVER_EXTRA)
	$(FRAMEWORKS) -m pip install -qq $(if $(CUDA),cupy-cuda$(CUDA)x,"cuda-toolkit[cudart]==13.*")
	$(FRAMEWORKS) -m pytest -m frameworks $(ARGS)
	$(if $(CUDA),,$(FRAMEWORKS) tests/simulated/run.py \
		$(FRAMEWORKS) -m pytest -m "frameworks and simulated" tests/frameworks)

lint: ## Check style, types and layers
	@$(INSTALL) $(VENV) lint nvtx
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache
	@echo "$(BIN)/clang-format --dry-run --Werror ..."
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: ## Reformat the Python and the C++
	@$(INSTALL) $(VENV) lint
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

bench: ## Run benchmarks/run.py, beside the peers that are in the environment
	@$(INSTALL) $(VENV) bench dask $(DRIVER_EXTRA)
	$(BIN)/python benchmarks/run.py $(ARGS)

check-wheel: ## Build the sdist and the wheel, and use them from outside the checkout
	@$(INSTALL) $(VENV) lint
	$(BIN)/python tests/package/check_wheel.py

sanitize: sanitize-thread sanitize-address ## Test under ThreadSanitizer and AddressSanitizer

sanitize-thread sanitize-address: sanitize-%:
	@$(INSTALL) $(VENV) test
	tests/sanitizers/run $(VENV) $* $(ARGS)
