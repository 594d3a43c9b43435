"""Correctly rounded sums, beside keyfold's default and the inexact peers."""

from keyfold.bench.results import INEXACT
from keyfold.bench.workload import Call, Operands, peer
from keyfold.bench.workloads.counts import Counts
from keyfold.bench.workloads.rows import Rows


class ExactCounts(Counts):
    exact = True


class ExactRows(Rows):
    exact = True


@peer(ExactCounts, "keyfold", "torch", group=INEXACT, compiles=True)
@peer(ExactRows, "keyfold", "torch", group=INEXACT, compiles=True)
def _default(w: ExactCounts | ExactRows, a: Operands) -> Call:
    return (Counts if isinstance(w, Counts) else Rows)(**vars(w)).keyfold(a)
