# Ascend has an environment of its own, because triton-ascend overwrites the files of triton.
ASCEND_VENV := .venv-ascend
ASCEND_PIP := $(ASCEND_VENV)/bin/python -m pip install --quiet --disable-pip-version-check
ASCEND_CHIPS := Ascend910B1 Ascend950PR_9599
ASCEND_TESTS := -m pytest -q -p no:cacheprovider --confcutdir=tests/ascend tests/ascend
NPU_REPORT := npu-report.txt

.PHONY: test-ascend test-ascend-cases check-npu $(ASCEND_CHIPS:%=lower-for-%)

# No device is needed. Each chip has a process of its own.
test-ascend: $(ASCEND_VENV)/.installed
	$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync $(ASCEND_CHIPS:%=lower-for-%)

# The same for every case in the file that CANN_CASES names.
test-ascend-cases:
	$(MAKE) --no-print-directory test-ascend ARGS="--all-cases -k outside"

# MALLOC_PERTURB_ makes the lowered code's buffers start dirty, as on a chip.
$(ASCEND_CHIPS:%=lower-for-%): lower-for-%:
	MALLOC_PERTURB_=90 $(ASCEND_VENV)/bin/python $(ASCEND_TESTS) --chip $* $(ARGS)

# On a real chip, in the caller's environment, which has CANN, torch-npu and triton-ascend.
check-npu:
	$(PYTHON) tests/report.py $(NPU_REPORT) \
	    '$(PYTHON) -m pip install --quiet -e ".[bench]" pytest' \
	    '$(PYTHON) -m torch.utils.collect_env' \
	    '$(PYTHON) -c "import torch; print(torch.npu.get_device_name())"' \
	    '$(PYTHON) $(ASCEND_TESTS) --chip npu' \
	    '$(PYTHON) -m keyfold bench --peers --device npu $(ARGS)'

# triton-ascend goes second, so that its files win. The tests use its private interfaces, hence the exact release.
$(ASCEND_VENV)/.installed: ascend.mk pyproject.toml
	$(PYTHON) -m venv $(ASCEND_VENV)
	$(ASCEND_PIP) torch==2.13.0 'numpy<2.4' triton==3.6.0
	$(ASCEND_PIP) 'numpy<2.4' triton-ascend==3.6.0.post4 -e '.[bfloat16]' pytest
	touch $@
