# `make serve` and `make test` need only Python 3.11 or later. Neither compiles anything.

PYTHON ?= $(shell for name in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles what it imports anyway, and compiling everything doubles the time to install.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile \
	--constraint constraints.txt
# With this set as well, every process that a test starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# For two cores. Most tests spend some of their time waiting, and an engine's do not.
WORKERS ?= 3
ENGINE_WORKERS ?= 2
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadscope
MAIN_SUITE := tests $(addprefix --ignore tests/,dashboard deploy engines gpu heavy image pool real)

.PHONY: serve test test-quick test-engines test-operations test-heavy test-gpu test-real test-all
.PHONY: test-pool test-image test-windows wheels test-assets lint format llamacpp bench eval-agents soak clean

serve: $(VENV)/.base
	@exec $(BIN)/infermux serve --config config.toml $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(MAIN_SUITE) $(ARGS)

test-quick: $(VENV)/.dev
	$(PYTEST) $(MAIN_SUITE) -m 'not downloads and not slow' $(ARGS)

test-engines: llamacpp
	$(PYTEST) --numprocesses $(ENGINE_WORKERS) --split-cores tests/engines $(ARGS)

test-operations: $(VENV)/.dev
	$(PYTEST) tests/dashboard tests/deploy $(ARGS)

test-heavy: llamacpp
	$(BIN)/pytest tests/heavy $(ARGS)

test-gpu: llamacpp
	$(BIN)/pytest tests/gpu $(ARGS)

# A new user's path: the release, SmolLM3 and SmolVLM by their hub ids, and every chat template.
test-real: llamacpp
	$(BIN)/pytest tests/real $(ARGS)

# SmolLM3 over three gateways in network namespaces, which takes root, and every way to lose one.
test-pool: llamacpp
	$(BIN)/pytest tests/pool $(ARGS)

# The container image, built and run with podman, as root.
test-image: llamacpp
	$(BIN)/pytest tests/image $(ARGS)

test-windows: $(VENV)/.dev
	$(BIN)/python -m tests.windows $(ARGS)

test-all: test test-engines test-operations test-heavy test-gpu test-real test-pool test-image test-windows

# Without building anything, on each platform.
wheels: $(VENV)/.dev
	for platform in x86_64-manylinux_2_31 x86_64-pc-windows-msvc aarch64-apple-darwin; do \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile pyproject.toml --quiet --extra tracing \
			--constraint constraints.txt --only-binary :all: \
			--python-version 3.11 --python-platform $$platform >/dev/null || exit 1; \
	done

test-assets: $(VENV)/.dev
	$(BIN)/python -m tests.assets

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: llamacpp
	$(BIN)/python -m benchmarks.agent
	$(BIN)/python -m benchmarks.agent --large
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.prose
	$(BIN)/python -m benchmarks.native
	$(BIN)/python -m benchmarks.pool
	$(BIN)/python -m benchmarks.hybrid
	$(BIN)/python -m benchmarks.sampler
	$(BIN)/python -m benchmarks.modalities
	$(BIN)/python -m benchmarks.transcription
	$(BIN)/python -m benchmarks.largest_bodies
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.priorities
	$(BIN)/python -m benchmarks.responsiveness
	$(BIN)/python -m benchmarks.scheduling
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.memory

eval-agents: llamacpp
	$(BIN)/python -m benchmarks.eval_agents $(ARGS)

soak: llamacpp
	$(BIN)/python -m benchmarks.soak $(ARGS)

# The llama.cpp that the tests install. It is compiled once for each machine, into their cache.
llamacpp: $(VENV)/.dev
	$(BIN)/python -m tests.assets.llama_cpp

clean:
	rm -rf $(VENV)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/it"; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing infermux into $(VENV) ..."
	@$(INSTALL) --only-binary :all: --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --only-binary :all: --editable '.[dev]'
	@touch $@ $(VENV)/.base
