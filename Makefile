PYTHON ?= python3
BIN := .venv/bin
NEED_GPU = $(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU here.')"
# Many tests start a process, and each would compile the package afresh if no bytecode were kept.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(<D)/bin/pytest -q -n auto --maxprocesses 8 \
	--dist worksteal $(TEST_FLAGS)
TEST_FLAGS =
# CI installs in a quicker way, and sets these two.
INSTALL = $(BIN)/pip install -q
INSTALL_TORCH = $(BIN)/pip install -q

.PHONY: demo test test-all lint reference test-vllm test-oldest test-pinned gpu-check gpu-bench

demo: .venv/installed
	$(BIN)/feelscope demo --out demo

test: .venv/installed
	$(PYTEST)

test-all: .venv/installed
	$(PYTEST) -m "slow or not slow"

test-oldest: .venv-oldest/installed
	$(PYTEST)

# On the versions that vLLM pins. Its engines are too large to start side by side.
test-pinned: .venv-vllm/installed
	$(PYTEST) --ignore tests/real_vllm

reference: .venv/installed
	$(BIN)/python -m scripts.reference

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# vLLM pins its own torch and takes 9 GB, so it gets an environment of its own.
test-vllm: .venv-vllm/installed .venv-inspect/installed
	.venv-vllm/bin/pytest -q tests/real_vllm

# For a bare, offline GPU node: it installs nothing, and uses the Python that is there. It names
# no tests, so that no new one can be forgotten, and it lists each that is skipped, with the reason.
gpu-check: need-gpu
	$(PYTHON) -m pytest -q -rsfE -m "slow or not slow" -p support.bare_node $(TEST_FLAGS)
	$(PYTHON) -m bench.throughput --shape gemma-3-27b --conversations 8 --check \
		--against forward-only

# The benchmark comes in pieces, each a target: gpu-pass-gemma-3-27b, say. bench/README.md has
# the rates that size them. FLAGS go to bench.throughput, and win over ours.
OUT = bench/results
SHAPES = gemma-3-27b gemma-4-31b gemma-4-26b-a4b
LOADED = gemma-3-12b
USED = half-gemma-3-12b
SMALL = smollm2-135m
FLAGS =
KERNEL_FLAGS =
USED_FLAGS =
# The rows with targets come first, in case the GPU has to be given back early.
PIECES = $(SHAPES:%=gpu-pass-%) gpu-tracing gpu-streaming gpu-generation gpu-startup \
	$(SHAPES:%=gpu-vllm-%) gpu-loading gpu-watching $(SHAPES:%=gpu-kernels-%) \
	$(SHAPES:%=gpu-transformers-%)
# Each gives the engine 9 to 13 seconds of work on an H100, or a third of that beside transformers.
CONVERSATIONS_gemma-3-27b = 16
CONVERSATIONS_gemma-4-31b = 8
CONVERSATIONS_gemma-4-26b-a4b = 32
CONVERSATIONS = $(or $(CONVERSATIONS_$*),8)
# A piece starts no round after 5 minutes, and is interrupted before 8.
LIMIT = timeout --foreground --signal INT --kill-after 15 450
THROUGHPUT = $(LIMIT) $(PYTHON) -m bench.throughput --shape $* --turns 8 --spread 0.5 \
	--check --rounds 3 --budget 300 --name $(@:gpu-%=%) --out "$(OUT)"

.PHONY: gpu-targets gpu-tracing gpu-streaming gpu-generation gpu-startup gpu-loading gpu-watching need-gpu

gpu-bench: need-gpu
	$(MAKE) --keep-going --jobs 1 --assume-old need-gpu $(PIECES); status=$$?; \
		$(MAKE) gpu-targets && exit $$status

gpu-targets:
	$(PYTHON) -m bench.targets $(SHAPES:%=--shape %) --loaded $(LOADED) --used $(USED) \
		--out "$(OUT)"

gpu-pass-%: need-gpu
	$(THROUGHPUT) --conversations $(CONVERSATIONS) --against forward-only $(FLAGS)

gpu-vllm-%: need-gpu
	$(THROUGHPUT) --conversations $(CONVERSATIONS) --against vllm $(FLAGS)

gpu-transformers-%: need-gpu
	$(THROUGHPUT) --conversations $$(( ($(CONVERSATIONS) + 1) / 3 )) \
		--against transformers-per-conversation --against transformers-flex \
		--against transformers-cached --against transformers-cached-flex $(FLAGS)

gpu-kernels-%: need-gpu
	$(LIMIT) $(PYTHON) -m bench.kernels --shape $* --out "$(OUT)" $(KERNEL_FLAGS)

# These four write a model of 13 GB to TMPDIR.
gpu-tracing gpu-streaming: need-gpu
	$(LIMIT) $(PYTHON) -m bench.$(@:gpu-%=%) --shape $(USED) --out "$(OUT)" $(USED_FLAGS)

gpu-generation gpu-watching: need-gpu
	$(LIMIT) $(PYTHON) -m bench.$(@:gpu-%=%) --shape $(USED) --out "$(OUT)"

gpu-startup: need-gpu
	$(LIMIT) $(PYTHON) -m bench.startup --shape $(SMALL) --out "$(OUT)"

# The model takes 24 GB of TMPDIR while it is read.
gpu-loading: need-gpu
	$(LIMIT) $(PYTHON) -m bench.loading --shape $(LOADED) --rounds 3 --out "$(OUT)"

need-gpu:
	$(NEED_GPU)

# Without a GPU, take the newest CPU build of torch that pip offers: it is gigabytes smaller.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	if ! nvidia-smi -L >/dev/null 2>&1; then \
		cpu=$$($(BIN)/pip index versions torch 2>/dev/null | grep -o '[0-9.]*+cpu' | head -n 1); \
		[ -z "$$cpu" ] || $(INSTALL_TORCH) "torch==$$cpu"; \
	fi
	$(INSTALL) -e '.[dev,ray]'
	touch $@

.venv-vllm/installed: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install -q -e '.[dev,ray,vllm]'
	touch $@

# A client for the tests of `feelscope serve`. Beside vLLM it would downgrade other packages.
.venv-inspect/installed:
	$(PYTHON) -m venv .venv-inspect
	.venv-inspect/bin/pip install -q --no-compile inspect-ai openai
	touch $@

# The lowest version that pyproject.toml allows of each dependency, and today's tools for testing.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install -q uv
	.venv-oldest/bin/uv pip install -q --python .venv-oldest --resolution lowest-direct -e '.[ray]'
	.venv-oldest/bin/uv pip install -q --python .venv-oldest -e '.[dev]'
	touch $@
