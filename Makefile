PYTHON ?= python3
BIN := .venv/bin
# uv provides the interpreter in .python-version. If uv is not installed, it goes into .tools.
UV := $(or $(shell command -v uv),.tools/bin/uv)
# Tests start many processes, each of which would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-data test-models lint lint-page bench lock

install: .venv/installed

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

.venv/installed: pyproject.toml requirements.lock .python-version | $(UV)
	$(BIN)/python --version 2>/dev/null | grep -q " $$(cat .python-version)\." || $(UV) venv --clear
	$(UV) pip sync --quiet --compile-bytecode --python .venv requirements.lock
	$(UV) pip install --quiet --python .venv --no-deps --editable .
	touch $@

# `make lock UPGRADE=--upgrade` moves every library to its latest release.
lock: | $(UV)
	$(UV) pip compile --quiet --universal --extra dev --no-header --no-annotate $(UPGRADE) \
		--output-file requirements.lock pyproject.toml

demo: install
	$(BIN)/cinevox demo

# Three single-threaded processes keep two cores busy, because many tests wait for servers.
# Compute processes lower their own priority; at niceness 19, no test process can starve them.
# Huge pages reduce the time that the tests spend on page faults.
TEST_PROCESSES ?= 3
test: test-models
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 nice -n 19 \
		$(BIN)/pytest -n $(TEST_PROCESSES) --dist loadgroup --no-loadscope-reorder

test-data: install
	$(BIN)/python -m tests.public_data

test-models: install
	$(BIN)/python -m tests.support.pretrained

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

node_modules/.package-lock.json: package.json package-lock.json
	npm ci

lint-page: node_modules/.package-lock.json
	npm run lint

bench: install
	$(BIN)/python -m benchmarks
	$(BIN)/pytest -m long --timeout 3600
