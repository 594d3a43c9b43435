"""CANN's own cases, which lie outside the project. They are taken only with `--all-cases`."""

import json

import numpy as np
import pytest
import test_cann

import keyfold as kf
import support

MOST_RUN = 2**21  # elements; the plans of a larger case are only lowered

CASES = [json.loads(line) for line in test_cann.CASES.read_text().splitlines()]


class Lowered(Exception):
    """Ends a case before its result is wanted."""


class OnlyLowers(support.Backend):
    def run(self, function, *args, **kwargs):
        import stand_in

        plan = super().run(kf.explain, function, *args, **kwargs).plan
        stand_in.lower(plan.recipe, plan.chip)
        raise Lowered

    check = run


@pytest.mark.parametrize("seed", range(len(CASES)), ids=lambda seed: f"{seed}-{CASES[seed]['op']}")
def test_outside_case(npu, stand_in, seed):
    case, rng = CASES[seed], np.random.default_rng(seed)
    check = test_cann.CHECKS.get(case["op"], test_cann._check_elements)
    if case["dtypes"]["self"] in ("float64", "complex128"):
        with pytest.raises(TypeError, match="has no arithmetic for"):
            check(npu, rng, case)
        stand_in.tally["cases refused"] += 1
    elif case["max_numel"] > MOST_RUN:
        with pytest.raises(Lowered):
            check(OnlyLowers(npu.name, npu.kernels, npu.device), rng, case)
        stand_in.tally["cases only lowered"] += 1
    else:
        check(npu, rng, case)
        stand_in.tally["cases run"] += 1
