# Each target builds the environment that it needs, and builds it again when pyproject.toml changes.
# Installing the package also compiles the native kernel, so a change to that does the same.
PYTHON ?= python3
BIN := .venv/bin
XLA := .venv-xla/bin
SOURCES := pyproject.toml setup.py $(wildcard updaters/_kernels/csrc/*.[ch])
PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# torch_xla 2.9 has wheels for these platforms only.
HAS_XLA := $(shell $(PYTHON) -c "import platform, sys; print(platform.system() == 'Linux' and platform.machine() == 'x86_64' and sys.version_info < (3, 14))")

.PHONY: demo quick test lint test-current test-xla test-asan bench bench-xla prove

demo: .venv/has-train
	$(BIN)/python scripts/train.py $(ARGS)

# What serves while editing: one process's tests of the library itself, on a current torch.
quick: .venv/has-train .venv/has-dev
	$(BIN)/python $(PYTEST) $(addprefix --ignore=tests/,examples kernels ranks recipes selftest test_install.py step/test_ecosystem.py)

test: lint test-current test-xla

lint: .venv/has-train .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-current: .venv/has-train .venv/has-dev .venv/has-bench .venv/has-lm .venv/has-peers
	$(BIN)/python $(PYTEST)

ifeq ($(HAS_XLA),True)
# The oldest torch runs those of the library's tests that its version could change. Those of the scripts, the recipes
# and the packaging run once, above.
test-xla: .venv-xla/has-all
	$(XLA)/python $(PYTEST) --oldest $(addprefix --ignore=tests/,examples recipes test_install.py)
	$(XLA)/python $(PYTEST) --xla
else
test-xla:
	@echo "Skipping torch 2.9 and the XLA tests: torch_xla 2.9 has no wheel for this platform and Python."
endif

# The native kernel's tests, on a copy of the package that is built with GCC's AddressSanitizer.
test-asan: .venv/has-dev
	CFLAGS="-g -fsanitize=address" $(BIN)/python setup.py --quiet build --force --build-base build/asan --build-lib build/asan/lib
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=build/asan/lib $(BIN)/pytest -q --capture=sys tests/kernels/test_native.py tests/kernels/test_survey.py

# Importing bitsandbytes would otherwise ask Hugging Face for a kernel that the benchmark does not use.
bench: .venv/has-bench
	HF_HUB_OFFLINE=1 $(BIN)/python scripts/benchmark.py $(ARGS)

bench-xla: .venv-xla/has-all
	$(XLA)/python scripts/benchmark.py --device xla $(ARGS)

prove: .venv/has-train .venv/has-lm
	$(BIN)/python scripts/prove.py nan
	$(BIN)/python scripts/prove.py small-updates
	$(BIN)/python scripts/prove.py quality
	$(BIN)/python scripts/prove.py muon
	$(BIN)/python scripts/prove.py lm $(ARGS)

.NOTPARALLEL:

.venv/has-%: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.venv-xla/has-all: $(SOURCES)
	test -x $(XLA)/pip || $(PYTHON) -m venv .venv-xla
	$(XLA)/python -m pip install --quiet --editable ".[xla,train,dev]"
	touch $@
