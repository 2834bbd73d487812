PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# Many tests wait rather than compute, so use more workers than cores.
PYTEST := -q -n 4 --dist worksteal

.PHONY: demo service test test-all generated savers stacks matrix mutate lint format bench

demo: $(READY)
	$(BIN)/python examples/demo.py

service: $(READY)
	$(BIN)/python -m uv pip install -q -p .venv --group service
	$(BIN)/uvicorn service.app:app --app-dir examples --host 127.0.0.1 $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(PYTEST) --sample -m "not slow" $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest $(PYTEST) $(ARGS)

SEEDS ?= 0:3000
generated: $(READY)
	STATUS_SAVER_TEST_SEEDS=$(SEEDS) $(BIN)/python -m pytest -q -n 2 tests/generated $(ARGS)

stacks: .venvs/stacks/ready
	.venvs/stacks/bin/python -m pytest -q -n 2 --dist loadfile tests/stacks/test_*.py $(ARGS)
	.venvs/stacks/bin/python -m pytest -q -n 2 tests/production/test_claims.py -k valkey $(ARGS)
	.venvs/stacks/bin/python -m pytest $(PYTEST) --stores valkey,dynamodb --sample -m scenario $(ARGS)

savers: $(READY)
	$(BIN)/python -m pytest $(PYTEST) --stores more -m scenario $(ARGS)
	LANGGRAPH_STRICT_MSGPACK=true $(BIN)/python -m pytest $(PYTEST) --stores sqlite -m scenario $(ARGS)

matrix: $(READY)
	$(BIN)/python -m tests.matrix $(ON) -- $(PYTEST) $(ARGS)

mutate: $(READY)
	$(BIN)/python -m uv pip install -q -p .venv --group mutate
	$(BIN)/python -m tests.mutate $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

bench: $(READY)
	mkdir -p build
	$(BIN)/python -m uv pip install -q -p .venv --group bench
	$(BIN)/python -m benchmarks --json build/bench.json $(ARGS)
	$(BIN)/python -m benchmarks.chart build/bench.json benchmarks/speed.svg

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv
	$(BIN)/python -m uv pip install -q --compile-bytecode -p .venv -e '.[sqlite,postgres,cli]' \
		--group test --group savers --group lint
	touch $@

# An environment of its own, as these packages limit which LangGraph can be installed.
.venvs/stacks/ready: $(READY)
	$(BIN)/python -m uv venv -q --allow-existing -p $(BIN)/python $(@D)
	$(BIN)/python -m uv pip install -q --compile-bytecode -p $(@D) -e '.[postgres,cli]' --group stacks
	touch $@
