# On a machine with a GPU, in the caller's environment: nothing is installed.
GPU_PYTHON := PYTHONPATH=$(CURDIR)/src $(PYTHON)

.PHONY: test-gpu

# Without a device the tests would fall back on the interpreter and pass, so that is refused first.
# Most of the time goes into compiling kernels, hence a process for each core.
test-gpu:
	$(GPU_PYTHON) -c "import torch, triton; print(torch.cuda.get_device_name(), torch.__version__, triton.__version__)"
	$(GPU_PYTHON) -m pytest -q -n auto --maxprocesses=16 -k "triton or cuda" --ignore=tests/distributed_arrays $(ARGS)
	$(GPU_PYTHON) -m keyfold bench --quick --device cuda
