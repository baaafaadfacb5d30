# Every target sets up what it needs in .venv, from Python alone.

# The interpreter for a new .venv, as uv takes it: a range, a version or a path. torch-xla has no build beyond 3.13.
PYTHON ?= >=3.11,<3.14
# More arguments for pytest, the benchmarks or the drill, as in: make test ARGS="-k cache"
ARGS ?=

BIN := .venv/bin
UV := .tools/uv/bin/uv
# Two processes, each of which takes the next group of tests when it is free. tests/conftest.py makes and orders the groups.
LANES := -n 2 --dist loadgroup --no-loadscope-reorder

# Where .ci/run puts SeaweedFS, PostgreSQL and Kubernetes. Without them, moto's server and SQLite stand in, and some tests skip.
export PATH := $(PATH):$(CURDIR)/.tools/seaweedfs/bin:$(CURDIR)/.tools/postgres/bin:$(CURDIR)/.tools/kubernetes/bin

.PHONY: demo ui test test-integration test-long test-oldest test-newest-torch test-gpu lint docs bench drill

demo: .venv/.installed-demo
	$(BIN)/rayxla demo

ui: .venv/.installed-demo
	$(BIN)/rayxla demo --ui

test: .venv/.installed-dev
	$(BIN)/pytest $(LANES) -m "not slow and not long" $(ARGS)

test-integration: .venv/.installed-dev .tools/libraries/.installed
	$(BIN)/pytest $(LANES) -m "slow and not long and not gpu" $(ARGS)

test-long: test-oldest test-newest-torch .tools/libraries/.installed
	$(BIN)/pytest $(LANES) -m "long and not gpu" $(ARGS)

test-gpu: .venv/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU here.")'
	$(BIN)/pytest -m gpu $(ARGS)

# The strategies of cpu and gpu, and one whole DAG.
test-newest-torch: .tools/newest-torch/.installed
	$(<D)/bin/pytest tests/test_whole_retrain.py -m long $(ARGS) || [ $$? = 5 ]
	$(<D)/bin/pytest -m "slow and not long and not gpu" -k "(cpu- or nccl-) and not ddp-2 and not fsdp-4" \
		tests/strategies/test_native.py tests/cluster/trainer tests/cluster/train tests/checkpoints $(ARGS) || [ $$? = 5 ]

# pytest's status 5 says that ARGS chose none of these.
test-oldest: .venv/.installed-dev .tools/oldest/.installed
	RAYXLA_OLDEST_AIRFLOW=$(CURDIR)/.tools/oldest/bin/python \
		$(BIN)/pytest tests/execution tests/ui/test_fab.py -m "slow and not long" $(ARGS) || [ $$? = 5 ]

bench: .venv/.installed-dev .tools/astro/.installed .tools/litdata/.installed .tools/groceries/.installed
	$(BIN)/python -m benchmarks $(ARGS)

drill: .venv/.installed-dev
	$(BIN)/python -m tests.drill $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The site has the repository's layout, so that the same relative links work in both. A broken one fails the build.
docs: .venv/.installed-dev
	$(BIN)/python -m tools.reference
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md docs examples dags_examples build/pages
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	@echo "To read it, with its search: python3 -m http.server --bind 127.0.0.1 --directory build/site"

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet --constraint constraints.txt uv

.venv/pyvenv.cfg: | $(UV)
	$(UV) venv --python "$(PYTHON)" .venv

.tools/oldest/.installed: tests/oldest-airflow.txt pyproject.toml | $(UV)
	$(UV) venv --clear --python "$(PYTHON)" $(@D)
	$(UV) pip install --python $(@D) --compile-bytecode --requirement $< --editable .
	touch $@

# The packages of .venv, with the newest torch in place of the one that torch-xla needs.
.tools/newest-torch/.installed: .venv/.installed-dev
	$(UV) venv --clear --seed --python .venv $(@D)
	$(@D)/bin/pip install --quiet torch==$$($(BIN)/python -c 'from airflow_provider_rayxla.devices.versions import *; print(NEWEST_TORCH)')
	$(UV) pip freeze --python .venv | grep -Ev '^(torch|torch-xla|triton|nvidia-.*)==' > $(@D)/requirements.txt
	$(UV) pip install --python $(@D) --compile-bytecode --no-deps --requirement $(@D)/requirements.txt
	touch $@

# pytorch-forecasting's wheel has folders at its top whose names would hide ours.
.tools/libraries/.installed: tests/libraries.txt | .venv/pyvenv.cfg
	$(UV) pip install --python .venv --compile-bytecode --no-deps --target $(@D) --requirement $<
	rm -rf $(@D)/docs $(@D)/examples $(@D)/tests
	touch $@

# A baseline or a data set of the benchmarks, with those of its requirements that .venv lacks.
.tools/%/.installed: benchmarks/%.txt | .venv/pyvenv.cfg
	$(UV) pip install --python .venv --compile-bytecode --no-deps --target $(@D) --requirement $<
	touch $@

# One stamp per extra. Without compiled bytecode, the first imports take twice as long.
.venv/.installed-%: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --python .venv --compile-bytecode --constraint constraints.txt --editable ".[$*]"
	touch $@
