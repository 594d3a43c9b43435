"""The shape of the code: imports go one way, and no reduction can be left half added."""

import ast
import graphlib
from pathlib import Path

import numpy as np
import pytest
import torch

import keyfold as kf
from keyfold import backends
from keyfold.backends.triton.ascend.chips import CHIPS
from keyfold.backends.triton.chip import H100, force_chip
from keyfold.core.reductions import REDUCTIONS
from support import TORCH_CPU, TRITON, draw, draw_index

ROOT = Path(kf.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
PUBLIC = [name for name, facts in REDUCTIONS.items() if not facts.is_internal]


def _imports(module):
    """Those inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def test_no_imports_form_a_circle_outside_torch():
    """A derivative is a problem, so `torch` calls back into what called it."""
    outside = {module for module in MODULES if module.split(".")[1:2] != ["torch"]}
    graphlib.TopologicalSorter({module: _imports(module) & outside for module in outside}).prepare()


def test_nothing_below_the_operators_imports_them():
    lower = [
        module
        for module in MODULES
        if module.split(".")[1:2] in (["core"], ["arrays"], ["backends"], ["prepared"])
    ]
    assert len(lower) > 50
    assert not [
        (module, each) for module in lower for each in _imports(module) if ".ops" in each or each == "keyfold"
    ]


def _call(reduce):
    """The operator for the reduction, and its arguments beside the index and the source."""
    if REDUCTIONS[reduce].overwrites:
        return lambda run, index, src: run(kf.scatter, src[:5] * 0, 0, index, src)
    options = {"size": 5, "fill": 0} | ({"q": 0.3} if reduce == "quantile" else {})
    return lambda run, index, src: run(kf.aggregate, src, index[:, 0], reduce, **options)


@pytest.mark.parametrize("reduce", PUBLIC)
def test_every_reduction_on_every_back_end(forced, rng, reduce):
    facts = REDUCTIONS[reduce]
    if forced.strategy and facts.is_statistic and (forced.device or not facts.deviates):
        pytest.skip("it is made of other problems, which choose their own strategies")
    _call(reduce)(forced.check, draw_index(rng, (12, 2), 5), draw(rng, (12, 2), "float32", reduce))


@pytest.mark.parametrize("reduce", PUBLIC)
@pytest.mark.parametrize("chip", [H100, *CHIPS.values()], ids=lambda chip: chip.name)
def test_every_reduction_has_a_plan_on_every_chip(chip, reduce):
    with backends.force("triton"), force_chip(chip):
        explained = _call(reduce)(kf.explain, torch.zeros(999, 2, dtype=torch.int64), torch.zeros(999, 2))
    assert explained.plan.recipe.steps


@pytest.mark.parametrize("reduce", [name for name in PUBLIC if not REDUCTIONS[name].counts])
@pytest.mark.parametrize("place", [TORCH_CPU, *TRITON], ids=str)
def test_every_reduction_has_its_own_gradient(place, rng, reduce):
    index, src = place.put((draw_index(rng, (6, 1), 3), np.float64(draw(rng, (6, 1)))))
    with backends.force(place.kernels):
        assert torch.autograd.gradcheck(
            lambda src: _call(reduce)(place.run, index, src),
            src.requires_grad_(),
            check_forward_ad=True,
            fast_mode=place.kernels != "cpu",
        )
