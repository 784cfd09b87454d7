PYTHON ?= python3
BIN := .venv/bin
NEED_GPU = $(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU here.')"
EIGHT_TURNS = $(PYTHON) -m bench.throughput --turns 8 --rounds 3

.PHONY: demo test lint test-vllm gpu-check gpu-bench

demo: .venv/installed
	$(BIN)/feelscope demo --out demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# vLLM pins its own torch and takes 9 GB, so it gets an environment of its own.
test-vllm: .venv-vllm/installed
	.venv-vllm/bin/pytest -q tests/real_vllm

# For a bare, offline GPU node: it installs nothing, and uses the Python that is there.
gpu-check:
	$(NEED_GPU)
	$(PYTHON) -m pytest -q -m "not hub" tests/kernels --ignore tests/kernels/test_compiled.py \
		tests/engine/test_model.py tests/engine/test_loading.py tests/workflows/test_project.py
	$(PYTHON) -m bench.throughput --shape gemma-3-27b --conversations 8

# Every GPU row of docs/performance.md. vLLM comes last, so a node without it gets all the others.
gpu-bench:
	$(NEED_GPU)
	$(PYTHON) -m bench.kernels
	for shape in gemma-3-27b gemma-4-31b gemma-4-26b-a4b; do \
		$(EIGHT_TURNS) --shape $$shape --against forward-only --against transformers-per-turn || exit; \
	done
	$(EIGHT_TURNS) --shape gemma-3-27b --against vllm

# Without a GPU, take the newest CPU build of torch that pip offers: it is gigabytes smaller.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	if ! nvidia-smi -L >/dev/null 2>&1; then \
		cpu=$$($(BIN)/pip index versions torch 2>/dev/null | grep -o '[0-9.]*+cpu' | head -n 1); \
		[ -z "$$cpu" ] || $(BIN)/pip install -q "torch==$$cpu"; \
	fi
	$(BIN)/pip install -q -e '.[dev,ray]'
	touch $@

.venv-vllm/installed: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install -q -e '.[vllm]' pytest hypothesis
	touch $@
