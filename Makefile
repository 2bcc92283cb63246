PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for the command that a target runs, as in `make run ARGS="--port 9000"`.
ARGS ?=

BIN := .venv/bin
NATIVE := setup.py $(wildcard csrc/*) $(shell find src -name '*.pyx' -o -name '*.pxd')
DEV_REQUIREMENTS := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["dev"], sep="\n")

.PHONY: run test lint bench build clean

run: build
	$(BIN)/slotwise serve $(MODEL) $(ARGS)

test: .venv/dev build
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

lint: .venv/dev build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(BIN):$$PATH cython-lint $(filter %.pyx %.pxd,$(NATIVE))
	$(BIN)/mypy
	$(BIN)/stubtest --concise --mypy-config-file pyproject.toml --allowlist .ci/stubtest-allowlist.txt \
		$(subst /,.,$(patsubst src/%.pyx,%,$(filter %.pyx,$(NATIVE))))
	$(BIN)/lint-imports

bench: .venv/dev build
	$(BIN)/pytest bench/test_core.py -o addopts= --benchmark-columns=median,iqr,ops,rounds
	$(BIN)/python -m bench $(ARGS)

build: .venv/built

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Slotwise needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

# Installing compiles everything. After that, with the development tools at hand, only what changed is compiled.
.venv/built: pyproject.toml $(NATIVE) | $(BIN)/python
	$(if $(or $(filter pyproject.toml,$?),$(if $(wildcard .venv/dev),,no tools)), \
		$(BIN)/pip install --editable ., \
		$(BIN)/python setup.py --quiet build_clib build_ext --inplace)
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -c '$(DEV_REQUIREMENTS)' > .venv/dev.txt
	$(BIN)/pip install --quiet --requirement .venv/dev.txt
	touch $@

clean:
	rm -rf .venv build bench/results src/*.egg-info
	find src -name '*.so' -delete
