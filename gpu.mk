GPU_REPORT := gpu-report.txt
GPU_PYTHON := PYTHONPATH="$$PWD/src" $(PYTHON)
ON_TRITON := --ignore=tests/distributed_arrays -k "triton or ptx or cuda"

.PHONY: test-gpu test-ptx

# On a machine with a GPU, in the caller's environment: nothing is installed.
# Without a device the tests would fall back on the interpreter and pass, so that is refused first.
# Most of the time goes into compiling kernels, hence a process for each core.
test-gpu:
	$(PYTHON) -c "import torch; torch.cuda.init()"
	$(PYTHON) tests/report.py $(GPU_REPORT) \
	    '$(PYTHON) -m torch.utils.collect_env' \
	    '$(GPU_PYTHON) -m pytest -q -n auto --maxprocesses=16 --continue-on-collection-errors $(ON_TRITON) $(ARGS)' \
	    '$(GPU_PYTHON) -m keyfold bench --quick --peers --device cuda'

# No GPU is needed: the code that is compiled for an H100 runs on the host.
test-ptx: $(VENV)/.test-installed
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=0 $(BIN)/pytest -n 2 $(ON_TRITON) \
	    --ignore=tests/triton/test_compiled_kernels.py $(ARGS)
