# Each target does its own set-up in .venv, given Python and a C compiler.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TENSORFLOW ?= $(if $(filter x86_64,$(shell uname -m)),tensorflow-cpu,tensorflow)
RELEASE ?= 2.22
BUILD_INPUTS := pyproject.toml setup.py matex_comm.pth matex_comm/_core.pyx \
	$(wildcard matex_comm/core/*.pxi matex_comm/core/*/*.pxi)
# Without bytecode every rank compiles TensorFlow's sources again each time it starts. pip would
# make it on one core. As for pip, a package's file that does not compile is no error.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' matex_comm $(VENV)/lib || true

.PHONY: demo test test-all test-gpu lint clean

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -p no:benchmark -m 'not slow'

test-all: lint
	$(BIN)/python -m pytest -p no:benchmark

# On the GPUs that there are. Two ranks share one, if need be.
test-gpu:
	$(MAKE) VENV=.venv-gpu TENSORFLOW='tensorflow[and-cuda]' .venv-gpu/installed-for-tests
	.venv-gpu/bin/python -c 'import tensorflow as tf; tf.config.list_physical_devices("GPU") \
		or exit("TensorFlow finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")'
	timeout 600 .venv-gpu/bin/mpirun -n 2 .venv-gpu/bin/matex doctor
	TF_FORCE_GPU_ALLOW_GROWTH=true NVIDIA_TF32_OVERRIDE=0 \
		.venv-gpu/bin/python -m pytest tests/tensorflow/test_same_as_serial.py
	.venv-gpu/bin/python perf/training.py --gpu --links shm --json gpu.json \
		--contenders compiled_one_core matex_compiled one_core matex

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf .venv .venv-gpu .tox build dist *.egg-info matex_comm/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[mpich]' \
		'$(TENSORFLOW)~=$(RELEASE).0' scikit-learn
	$(COMPILE)
	touch $@

# tf-keras asks for the full `tensorflow` package, which would overwrite the one that is there.
$(VENV)/installed-for-tests: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[test,lint]'
	$(BIN)/python -m pip install --quiet --no-compile --no-deps 'tf-keras~=$(RELEASE).0'
	$(COMPILE)
	touch $@
