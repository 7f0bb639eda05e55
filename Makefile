# Each target sets up its own environment, in .venv, from Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
VERSIONS ?= oldest middle newest
TORCH := 2.13.0
# By the folder's name rerail tells a library from the script's own code.
TORCH_FOLDER := .venv-torch/site-packages
# Two files at once, since a group of workers often waits. tests/conftest.py puts the slow ones first.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# pytest's status is 5 if ARGS selects no test, as it may in one half of `make test`.
OR_NONE_SELECTED = $(if $(ARGS),|| test $$? = 5)

.PHONY: demo verify bench generate pin
.PHONY: test-quick test test-split test-rest test-torch test-programs test-versions test-system test-cluster test-all

demo: $(READY) ## Train on handwritten digits twice, the second time under kills, and compare
	$(BIN)/rerail drill --workers 2 --kills 3 examples/digits.py

test-quick: $(READY) ## The tests that start no worker
	$(PYTEST) tests/checkpoint tests/controller tests/storage tests/frameworks tests/test_*.py tests/feeds/test_sharding.py \
	  tests/cli/test_convert.py tests/cli/test_submit*.py tests/healing/test_membership.py \
	  tests/split --ignore tests/split/test_sweep.py $(ARGS)

test: $(READY) ## Needs only Python
	$(MAKE) --no-print-directory --jobs 2 --keep-going test-split test-rest

# These only compute, so at a low priority they use the time in which the others wait.
test-split: $(READY)
	nice -n 10 $(BIN)/pytest --quiet tests/split $(ARGS) $(OR_NONE_SELECTED)

test-rest: $(READY)
	$(PYTEST) $(addprefix --ignore tests/,split programs system cluster versions) $(ARGS) $(OR_NONE_SELECTED)

test-torch: $(READY) ## DataLoaders as input. torch stays out of .venv, since no other test may depend on it
	test -d $(TORCH_FOLDER)/torch-$(TORCH)*.dist-info || \
	  $(BIN)/pip install --quiet --upgrade --no-compile --target $(TORCH_FOLDER) --constraint constraints.txt torch==$(TORCH)
	PYTHONPATH=$(TORCH_FOLDER) $(BIN)/pytest -m '' -k torch tests/feeds/test_loaders.py $(ARGS)

test-programs: $(READY) ## Keras programs of many kinds, beside plain Keras and under kills
	$(PYTEST) tests/programs $(ARGS)

test-versions: $(READY) ## tests/versions on several TensorFlows. Needs Python 3.11 or 3.12
	for name in $(filter-out newest,$(VERSIONS)); do \
	  tests/versions/prepare $$name && .venv-$$name/bin/pytest -n 2 tests/versions $(ARGS) || exit; done
	$(if $(filter newest,$(VERSIONS)),$(BIN)/pytest -n 2 tests/versions $(ARGS))

test-system: $(READY) ## With the programs and the data that .ci/install lists
	$(PYTEST) tests/system $(ARGS)

# With RERAIL_TEST_KUBECONFIG, against that cluster, which must have the images. Without, against a local one.
test-cluster: $(READY)
	$(if $(RERAIL_TEST_KUBECONFIG),,tests/cluster/tooling/with-cluster) $(BIN)/pytest tests/cluster $(ARGS)

test-all: ## Every tier, with the tests that are marked `long`
	RERAIL_TEST_PYTHON_3_12=1 $(MAKE) test test-torch test-programs test-versions test-system test-cluster ARGS="-m '' $(ARGS)"

verify: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	benchmarks/run $(ARGS)

generate: $(READY) ## Rewrite the files that follow from the code
	$(BIN)/python -m tests.generated

pin: $(READY) ## Move constraints.txt to the newest versions that pyproject.toml admits
	{ echo '# The versions that CI and the images use. `make pin` renews them.'; \
	  $(BIN)/uv pip compile --quiet --all-extras --universal --python-version 3.11 --no-header --no-annotate pyproject.toml \
	  | sed -E 's/^tensorflow(==.*)/&\ntensorflow-cpu\1/'; } > constraints.new && mv constraints.new constraints.txt

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --constraint constraints.txt uv; }
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@
