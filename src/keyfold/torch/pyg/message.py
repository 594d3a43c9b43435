"""A layer's messages before they are built: gathered rows, perhaps times weights."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.arrays.layout import replace_axis

VIEWS = ("view", "reshape")
PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)
_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))


def is_plain(value: Any) -> bool:
    """Whether this is a dense tensor of real numbers, which no tracer or transform is following."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.dtype in _FLOATS
        and value.layout is torch.strided
        and not (value.is_nested or tensors.is_traced([value], gradients=False))
    )


@dataclass(eq=False, slots=True, weakref_slot=True)
class Message:
    """`(weights * source.index_select(dim, gather)).view(shape)`.

    It takes in a product with weights, and a view of each row. Any other use builds it by PyTorch's own
    steps, with every message of the same gather, and from then on each stands for its tensor. It is no
    tensor itself: `reading.py` tells which functions cannot notice.
    """

    _source: Tensor
    _gather: kf.Groups
    _dim: int
    shape: torch.Size
    dtype: torch.dtype
    _copies: bool  # whether it has its own copy of each factor, since the layer may write to them meanwhile
    _weights: Tensor | None = None  # of the source's rank
    _parent: "Message | None" = None
    _children: list[tuple[weakref.ref, Callable[[Tensor], Tensor]]] = field(default_factory=list)
    _built: Tensor | None = None

    @staticmethod
    def of(source: Tensor, gather: kf.Groups, dim: int, entries: int, copies: bool) -> "Message":
        shape = torch.Size(replace_axis(source.shape, dim, entries))
        return Message(tensors.copy(source) if copies else source, gather, dim, shape, source.dtype, copies)

    def reduced(self, index: kf.Groups, reduce: str) -> Tensor:
        source, weights, picks = self._source, self._weights, reduce not in ("sum", "mean")
        if torch.is_grad_enabled() and not self._copies:
            # PyTorch would save the messages. The program is free to write to what they were made of.
            learns = weights is not None and weights.requires_grad
            source = source.clone() if learns or (picks and source.requires_grad) else source
            weights = weights.clone() if picks and weights is not None else weights
        out = self._aggregate(source, index, reduce, weights, self.dtype)
        if picks and out.requires_grad:
            out = out * self._shares(out, index)
        return out if self._keeps_rows() else out.view(index.size, *self.shape[1:])

    def _aggregate(self, source: Tensor, index: kf.Groups, reduce: str, weights: Any, dtype: Any) -> Tensor:
        return kf.aggregate(
            source, index, reduce, dim=self._dim, gather=self._gather, weights=weights, dtype=dtype
        )

    def _shares(self, out: Tensor, index: kf.Groups) -> Tensor:
        """The terms' part of the gradient. PyG reduces into zeros, which PyTorch counts as one more tie."""
        is_zero, weights = (self._source == 0).float(), self._weights
        ties = self._aggregate(
            is_zero, index, "sum", None if weights is None else (weights != 0).float(), None
        )
        if weights is not None:
            ties = ties + kf.aggregate((weights == 0).float(), index, dim=self._dim)
        ties = ties.clamp(min=1).to(torch.promote_types(out.dtype, torch.float32))
        return torch.where(out == 0, ties / (ties + 1), 1).to(out.dtype)

    def is_pending(self, dim: int | None = None) -> bool:
        """Whether it is still unbuilt, with its entries along `dim`."""
        return self._built is None and (dim is None or dim in (self._dim, self._dim - self.ndim))

    def build(self) -> Tensor:
        if self._built is None and self._parent is not None:
            self._parent.build()
        elif self._built is None:
            self._become(kf.take(self._source, self._gather, dim=self._dim))
        assert self._built is not None
        return self._built

    def _become(self, built: Tensor) -> None:
        """Its children follow now, before the layer can write to it."""
        self._built = built
        for reference, step in self._children:
            if (child := reference()) is not None:
                child._become(step(built))

    def _derive(self, step: Callable[[Tensor], Tensor], **changes: Any) -> "Message":
        child = replace(self, _parent=self, _children=[], **changes)
        self._children.append((weakref.ref(child), step))
        return child

    def _keeps_rows(self) -> bool:
        return self._dim > 0 or self.shape[1:] == self._source.shape[1:]

    def _times(self, factor: Any) -> "Message | None":
        if type(factor) is Message:
            factor = factor.build() if factor.shape[-1] == 1 else None
        if not (self.is_pending() and self._keeps_rows()):
            return None
        if type(factor) in (int, float) and self._weights is None:
            return self._derive(lambda rows: rows * factor, _source=self._source * factor)
        if not (is_plain(factor) and factor.device == self.device and factor.ndim <= self.ndim):
            return None
        shape = (1,) * (self.ndim - factor.ndim) + factor.shape
        fits = all(have in (1, need) for have, need in zip(shape, self.shape, strict=True))
        if not (fits and factor.ndim and shape[self._dim] == self.shape[self._dim] and shape[-1] == 1):
            return None
        factor = factor.clone() if self._copies else factor
        weights = factor if factor.ndim == self.ndim else factor.view(shape)
        if self._weights is not None:  # their product may leave a range that the message keeps to
            weights = self._weights.double() * weights
        dtype = torch.promote_types(self.dtype, factor.dtype)
        return self._derive(lambda rows: rows * factor, _weights=weights, dtype=dtype)

    def _view(self, name: str, *arguments: Any, **options: Any) -> Any:
        shape = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments
        if self.is_pending(0) and not options and len(shape) > 1 and all(type(each) is int for each in shape):
            shape = torch.empty(self.shape, device="meta").view(shape).shape
            if shape[0] == self.shape[0]:
                source = self._source
                if self._weights is None:
                    source = source.reshape(source.shape[0], *shape[1:])
                return self._derive(lambda rows: rows.view(shape), _source=source, shape=shape)
        return getattr(self.build(), name)(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name in VIEWS:
            return lambda *arguments, **options: self._view(name, *arguments, **options)
        return getattr(self.build(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in PRODUCTS and len(arguments) == 2 and not options:
            return _product(*arguments)
        return _on_built(function, *arguments, **(options or {}))

    def __mul__(self, other: Any) -> Any:
        return _product(self, other)

    def __rmul__(self, other: Any) -> Any:
        return _product(other, self)

    @property
    def device(self) -> torch.device:
        return self._source.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def _product(left: Any, right: Any) -> Any:
    for message, factor in ((left, right), (right, left)):
        if type(message) is Message and (product := message._times(factor)) is not None:
            return product
    return _on_built(operator.mul, left, right)


def _on_built(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    arguments, options = tree_map_only(Message, Message.build, (arguments, options))
    return function(*arguments, **options)


def _forward(name: str) -> None:
    method = getattr(Tensor, name)
    setattr(Message, name, lambda *arguments: _on_built(method, *arguments))


for _name in ("add", "sub", "truediv", "floordiv", "mod", "pow", "matmul"):
    _forward(f"__{_name}__")
    _forward(f"__r{_name}__")
for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "neg", "pos", "getitem"):
    _forward(f"__{_name}__")
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _forward(f"__{_name}__")
