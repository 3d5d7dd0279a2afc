# Every target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin

# The newest CUDA release that the NVIDIA driver supports picks the extra. Empty without a GPU.
CUDA ?= $(shell $(PYTHON) p2pkv/doctor/driver.py)
EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))
# The torch that CI tests. The cuda12 extra brings its own.
TORCH := $(if $(filter cuda12,$(EXTRA)),,torch==2.13.0)
comma := ,

.PHONY: serve test lint load-test chaos-test granite-test agents-test deploy-test vllm-test

serve: .venv/.serve
	$(BIN)/p2pkv serve $(ARGS)

# Much of the tests' time is waiting for daemons, so three run at once. More threads each would only spin.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

load-test: .venv/.dev
	@test -x "$(VLLM_RS)" || { echo "Set VLLM_RS to vLLM's client; see docs/benchmarks.md."; exit 1; }
	$(BIN)/pytest -m load -s tests/gpu $(ARGS)

chaos-test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m load -s tests/integration $(ARGS)

granite-test: .venv/.dev
	$(BIN)/pytest -m real_weights tests/integration/test_families.py $(ARGS)

agents-test: .venv/.dev
	$(BIN)/pip install $(TORCH) -e ".[agents]"
	$(BIN)/pytest -m real_weights tests/integration/test_frameworks.py $(ARGS)

deploy-test: .venv/.dev
	$(BIN)/pytest -m deploy tests/deploy $(ARGS)

vllm-test: .venv/.dev
	@test -x "$(VLLM_VENV)/bin/vllm-router" || { echo "Set VLLM_VENV to vLLM's environment; see docs/vllm.md."; exit 1; }
	$(BIN)/pytest tests/vllm $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(TORCH) -e ".$(if $(EXTRA),[$(EXTRA)])"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(TORCH) -e ".[dev$(if $(EXTRA),$(comma)$(EXTRA))]"
	touch $@ .venv/.serve
