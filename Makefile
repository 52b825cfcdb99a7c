PYTHON ?= python3
BIN := .venv/bin
ARM ?= .venv/aarch64
ARM_SEEDS ?= 0:72
# Many tests start Python afresh, and compiling the sources each time would double their cost.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: ttnn-test demo test slow-test gpu-test gpu-bench arm-test chromium lint

demo: .venv/core
	$(BIN)/python examples/matmul.py --time
	$(BIN)/python examples/view_matmul.py view.html

test:
	$(MAKE) -j 2 lint chromium
	$(BIN)/pytest -q -n 2 -m "not slow"

slow-test: .venv/installed
	$(BIN)/pytest -q -n 2 -m slow

ttnn-test: .venv-ttnn/installed
	.venv-ttnn/python/bin/python -m pytest -q tests/metalium

gpu-test: .venv/installed
	$(BIN)/pytest -q -n 8 -k cuda

gpu-bench: .venv/installed
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/gpu_talking.py
	$(BIN)/python benchmarks/gpu_ops.py

# The host target on aarch64, emulated, which is ten times slower.
# qemu 7.2 fails an assertion of its own when a forked child starts a thread, so the tests of forks are left out.
arm-test: $(ARM)/python
	$(ARM)/python -m pytest -q -k "not interpreter and not fork" tests/runtime/targets/test_host.py tests/codegen/host \
		tests/codegen/llvm/test_conversions.py
	$(ARM)/python tests/fuzz --target host --seeds $(ARM_SEEDS) --timeout 600

$(ARM)/python: tests/aarch64.sh | .venv/core
	sh tests/aarch64.sh $(ARM) $(BIN)/pip

# The viewer's tests drive the system's Chromium, and are skipped where there is none and it cannot be installed.
chromium:
	@command -v chromium || command -v chromium-browser || command -v google-chrome || { \
		as_root=$$([ "$$(id -u)" = 0 ] || echo "sudo -n"); \
		$$as_root apt-get update -qq && $$as_root env DEBIAN_FRONTEND=noninteractive \
			apt-get install -qq -y --no-install-recommends chromium fonts-dejavu-core >/dev/null; \
	} || echo "Chromium could not be installed, so the page's tests will be skipped."

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The demo needs none of the tests' packages, of which torch alone can be gigabytes.
.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed: .venv/core
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# ttnn needs another Python and NumPy than the other tests, and a RISC-V compiler.
.venv-ttnn/installed: pyproject.toml tests/metalium/install.sh tests/metalium/stand_in.py
	rm -rf .venv-ttnn
	tests/metalium/install.sh .venv-ttnn
	touch $@
