"""A reduction whose terms arrive in batches, or lie in several processes."""

import copy
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from keyfold.arrays import Array, is_tensor, library
from keyfold.core import settings, states
from keyfold.core.dispatch import execute
from keyfold.core.exact import distinct
from keyfold.core.problem import Ravel, Scatter, own_index
from keyfold.core.reductions import REDUCTIONS
from keyfold.ops.aggregate import Options, describe, read_source
from keyfold.ops.arguments import check_choice, check_exact, read_length, read_reduction

_WHOLE_RATIO = 4  # outputs an entry, up to which visiting all costs less than finding those that are hit


class Accumulator:
    """`aggregate` along the first axis, of all the batches that are added or merged in.

    The first batch fixes the shape of a row, the type and the device.
    """

    def __init__(
        self,
        size: int,
        reduce: str = "sum",
        *,
        exact: bool = False,
        nan: str = "propagate",
        fill: Any = None,
        dtype: Any = None,
        ddof: int = 0,
    ) -> None:
        reduce = read_reduction(reduce)
        if REDUCTIONS[reduce].ranks:
            raise ValueError(f"reduce={reduce!r} needs all terms at once, so it cannot be accumulated")
        check_choice(nan, "nan", ("propagate", "omit"))
        check_exact(exact, reduce)
        exact = exact or (settings.all_exact and REDUCTIONS[reduce].can_be_exact)
        self._options: dict[str, Any] = {
            "size": read_length(size, "size"),
            "ddof": read_length(ddof, "ddof"),
            "exact": bool(exact),
            "nan": nan,
        }
        self._reduce, self._fill, self._dtype = reduce, fill, dtype
        # What another must share to be merged. As text, NaN equals itself.
        named = dtype if dtype is None or type(dtype).__module__ == "torch" else np.dtype(dtype).name
        self._traits = self._options | {
            "reduce": reduce,
            "fill": str(fill if fill is None else complex(fill)),
            "dtype": str(named).removeprefix("torch."),
        }
        self._like: Any = None  # the first batch's problem, without its arrays
        self._kind: dict[str, Any] = {}  # what all batches must share
        self._state: states.State = {}

    def add(
        self,
        src: Any,
        index: Any,
        weights: Any = None,
        *,
        ignore_index: int | None = None,
        invalid: str = "raise",
    ) -> None:
        """Take in a batch, at the cost of its entries. After an error nothing has changed."""
        src, weights = (
            each.resolve_conj().resolve_neg() if is_tensor(each) else each for each in (src, weights)
        )
        rules: dict[str, Any] = self._options | {"ignore_index": ignore_index, "invalid": invalid}
        options = Options(weights=weights, fill=self._fill, dtype=self._dtype, **rules)
        source = read_source(src, index, options)
        if source.is_lazy:
            raise TypeError("an Accumulator takes arrays in memory; give Dask arrays to aggregate")
        lib, (problem,) = source.lib, describe(source, index, [self._reduce], options)
        if lib.is_traced([problem.src, problem.weights]):
            raise TypeError("an Accumulator has no gradients and cannot be traced; detach its inputs")
        kind = {"device": lib.device_of(problem.src) or "NumPy", "row": tuple(problem.src.shape[1:])}
        kind |= {"type": problem.target.dtype, "type of terms": states.term_of(problem)}
        self._check_alike(kind)
        like = replace(problem, index=replace(problem.index, values=None), src=None, weights=None)
        if states.add(execute, self._state, problem):
            self._like = _prevailing(self._like, like)
        elif problem.index.size <= _WHOLE_RATIO * problem.src.shape[0]:
            self._take_in(like, kind, states.state_of(execute, problem))
        else:
            self._take_in_rows(like, kind, problem)

    def _take_in_rows(self, like: Scatter, kind: dict[str, Any], problem: Scatter) -> None:
        """Only those that the batch hits."""
        lib = library(problem.src)
        if problem.index.is_elementwise:  # of values with gaps, and checked already
            rows, keys = distinct(problem.index.values.reshape(-1))
            keys = keys.reshape(problem.src.shape)
        else:
            rows, keys = distinct(execute(Ravel((problem.index,))))
        problem.index = own_index(keys, len(rows), exact=problem.index.exact)
        new = states.state_of(execute, problem)
        both = states.merged(execute, like, [{name: each[rows] for name, each in self._state.items()}, new])
        state = {
            name: states.blank(like, name, each) for name, each in both.items() if name not in self._state
        }
        for name, each in self._state.items():  # gaps give each column a count of its own
            shape = len(each), *both[name].shape[1:]
            state[name] = each if each.shape == shape else lib.copy(lib.broadcast(each, shape))
        for name, each in both.items():
            execute(
                Scatter(
                    state[name],
                    0,
                    own_index(rows, len(state[name])),
                    each,
                    "replace",
                    False,
                    True,
                )
            )
        self._like, self._kind, self._state = _prevailing(self._like, like), kind, state

    def merge(self, other: "Accumulator") -> None:
        """Take in all that `other` holds, and leave it as it is."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"other must be an Accumulator, got {type(other).__name__}")
        self._check_alike(other._traits | other._kind)
        if other._like:
            copies = {name: library(each).copy(each) for name, each in other._state.items()}
            self._take_in(other._like, other._kind, copies)

    def all_reduce(self, group: Any = None) -> None:
        """Merge over a `torch.distributed` group. Each process must call this, and ends with the whole."""
        import torch
        from torch import distributed

        device, sums = self._kind.get("device"), self._options["exact"] and "total" not in self._state
        own = states.without_pair(self._state)
        shapes = {name: tuple(each.shape) for name, each in own.items()}
        kind = self._kind | {"device": getattr(device, "type", device)} if self._kind else {}
        # Integer sums are added where they lie. Any other state travels whole, to be merged in order.
        whole = (
            {}
            if sums
            else {name: each.cpu() if is_tensor(each) else each for name, each in self._state.items()}
        )
        everyone: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(everyone, (self._traits, kind, self._like, shapes, whole), group)
        for options, other, *_ in everyone:
            _check_same(options | other, everyone[0][0] | next((each[1] for each in everyone if each[1]), {}))
        if not (present := [each for each in everyone if each[2]]):
            return
        _, kind, _, _, is_whole = present[0]
        like = functools.reduce(_prevailing, [each[2] for each in present])
        device = device or (
            kind["device"] if kind["device"] == "NumPy" else torch.empty(0, device=kind["device"]).device
        )

        def here(array: Array) -> Array:
            return array if device == "NumPy" else array.to(device)

        if is_whole:
            state = states.merged(
                execute, like, [{name: here(a) for name, a in each[4].items()} for each in present]
            )
        else:
            state = {}
            for name, shape in dict(
                sorted((item for each in present for item in each[3].items()), key=lambda item: item[1])
            ).items():
                zeros = torch.zeros(shape, dtype=torch.int64, device="cpu" if device == "NumPy" else device)
                distributed.all_reduce(zeros.add_(torch.as_tensor(own.get(name, 0))), group=group)
                state[name] = zeros.numpy() if device == "NumPy" else zeros
        self._like, self._kind, self._state = _prevailing(self._like, like), kind | {"device": device}, state

    def result(self) -> Array:
        """The reduction so far. More may be added afterwards."""
        if not self._like:
            raise ValueError("nothing has been added, so the shape and type are unknown; add an empty batch")
        return states.finished(execute, self._like, self._state)

    def __copy__(self) -> "Accumulator":
        return copy.deepcopy(self)  # `add` may write to the state

    def _check_alike(self, facts: dict[str, Any]) -> None:
        _check_same(facts, self._traits | self._kind)

    def _take_in(self, like: Scatter, kind: dict[str, Any], state: states.State) -> None:
        merged = states.merged(execute, like, [self._state, state]) if self._like else state
        self._like, self._kind, self._state = _prevailing(self._like, like), kind, merged


def _prevailing(old: Scatter | None, new: Scatter) -> Scatter:
    """The two differ only in their default fill, which a batch with gaps turns to NaN."""
    return new if old is None or new.target.fill != new.target.fill else old


def _check_same(given: dict[str, Any], fixed: dict[str, Any]) -> None:
    for name in given.keys() & fixed.keys():
        if given[name] != fixed[name]:
            raise ValueError(f"the Accumulator's {name} is {fixed[name]}, but the other is {given[name]}")
