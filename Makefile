PYTHON ?= python3
TORCH := 2.13.0
TRITON := 3.7.1
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
BIN := .venv/bin
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/sparsemod
WHEELS = $(CACHE)/wheels/torch-$(TORCH)-cp$(shell $(BIN)/python -c "import sys; print(*sys.version_info[:2], sep='')")
SOURCES := pyproject.toml setup.py $(wildcard sparsemod/_native/csrc/*)

demo_EXTRAS := scipy,sim
test_EXTRAS := test,lint
bench_EXTRAS := bench
wheel_EXTRAS := wheel

.PHONY: demo test test-triton test-arm lint bench docs wheel torch-sparse

demo: .venv/.with-demo
	$(BIN)/python examples/quickstart.py $(MATRIX)

test: .venv/.with-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder \
		-m 'not slow and not triton' $(ARGS)

# On a GPU if there is one, and else in Triton's interpreter.
test-triton: .venv/.with-test
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python -m pip install --quiet triton==$(TRITON)
	$(MAKE) test ARGS='-m triton --dist load $(ARGS)'

# The Arm build of the kernels under qemu. Clang, as on a Mac, gets only the tests of each build.
gcc_ARM_TESTS := -k 'not portable and not cuda and not triton' tests/test_compact.py \
	tests/test_recurrent.py tests/test_sampling.py tests/test_sparse_product.py \
	tests/ops/test_long_sums.py tests/ops/test_rounding.py \
	$(patsubst %,tests/kernels/test_%.py,instructions native products reductions convolutions repeated)
clang_ARM_TESTS := -k neon tests/kernels

test-arm: .venv/.with-test
	$(MAKE) -j2 --output-sync test-arm-gcc test-arm-clang

test-arm-%:
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -p tests.arm.plugin --arm-compiler=$* \
		$($*_ARM_TESTS) $(ARGS)

lint: .venv/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.with-demo
	for page in operations reference wraps; do \
		$(BIN)/python docs/generate_$$page.py > docs/$$page.md || exit; \
	done

# One wheel for every supported Python, tagged for the oldest Linux that it runs on.
wheel: .venv/.with-wheel
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

# The two builds take about 6 and 17 minutes, so they run side by side and their wheels are kept.
torch-sparse: .venv/.with-demo
	$(MAKE) -j2 wheel-torch_scatter wheel-torch_sparse
	$(BIN)/python -m pip install --quiet --no-deps $(WHEELS)/*.whl

wheel-%:
	ls $(WHEELS)/$*-*.whl 2>/dev/null || CFLAGS=-g0 CXXFLAGS=-g0 $(BIN)/python -m pip wheel \
		--no-build-isolation --no-deps --no-cache-dir --wheel-dir $(WHEELS) $*

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==$(TORCH) wheel
	touch $@

.venv/.built: .venv/.torch $(SOURCES)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable .
	touch $@

# By name, pip takes the extras of what is installed. By path, it would compile the kernels again.
.venv/.with-%: .venv/.built
	$(BIN)/python -m pip install --quiet torch==$(TORCH) "sparsemod[$($*_EXTRAS)]==$(VERSION)"
	touch $@
