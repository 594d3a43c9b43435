"""Keeps the default run short."""

import pytest


def rest(*cases):
    """Parameters that run only with --all-cases. A tuple is one case of several arguments."""
    mark = pytest.mark.skipif("not config.getoption('--all-cases')", reason="run with --all-cases")
    return [pytest.param(*each if type(each) is tuple else [each], marks=mark) for each in cases]
