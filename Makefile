PYTHON ?= python3
BIN := .venv/bin
TRANSFORMERS4 := transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 datasets==4.4.2
OLDEST_TEST_PACKAGES := bitsandbytes build cryptography datasets hypothesis ipykernel nbclient peft playwright pytest \
	pytest-xdist sentence-transformers trl
PINNED_VERSIONS_ONLY := golden jobs planner/test_two_ranks.py recipes virtual
TESTS ?= tests/frameworks/test_trainer.py tests/nn tests/probes tests/test_harmless.py tests/torch_utils

.PHONY: demo check test test-transformers4 test-oldest lint docs
.PRECIOUS: .venv/with-%

demo: .venv/with-transformers
	$(BIN)/deepseed demo $(ARGS)

# Lint, types, and the tests that need no browser, server, download or second process.
check: lint
	$(BIN)/pytest --quick --numprocesses 2 --dist loadfile $(ARGS)

# Every test. One whose browser, tool or model cannot be installed is skipped, or fails under CI=true.
test: .venv/with-dev
	-$(BIN)/python -m tests.install_tools
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Only xdist is loaded, since the newer huggingface_hub registers a pytest plugin that the older one lacks.
test-transformers4: .venv/transformers4
	PYTHONPATH=$(abspath $<) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist.plugin --numprocesses 2 --dist loadfile $(TESTS) $(ARGS)

# The versions in requirements-oldest.txt. This downloads a CUDA build of torch, so CI does not run it.
test-oldest: .venv/oldest/installed
	$(<D)/bin/pytest --numprocesses 2 --dist loadfile $(addprefix --ignore tests/,$(PINNED_VERSIONS_ONLY)) $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/with-transformers
	$(BIN)/python docs/make_metrics.py

# Installs the package with one extra, at the pinned development versions.
.venv/with-%: pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable '.[$*]'
	touch $@

# A folder that goes ahead of the pinned versions on the path, and leaves them as they are.
.venv/transformers4: Makefile .venv/with-dev
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ $(TRANSFORMERS4)

# An environment of its own. Newer versions of pyarrow need NumPy 2, and DeepSpeed 0.16 fails to import with triton and no GPU.
.venv/oldest/installed: pyproject.toml requirements-oldest.txt
	$(PYTHON) -m venv --clear --upgrade-deps $(@D)
	$(@D)/bin/pip install --quiet --constraint requirements-oldest.txt torch numpy
	$(@D)/bin/pip install --quiet --requirement requirements-oldest.txt --editable .
	$(@D)/bin/pip install --quiet --constraint requirements-oldest.txt 'pyarrow<20' $(OLDEST_TEST_PACKAGES)
	$(@D)/bin/pip uninstall --quiet --yes triton
	touch $@
