"""A layer's messages before they are built: gathered rows, perhaps times weights."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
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


@dataclass(eq=False, slots=True)
class Message:
    """`(weights * source.index_select(dim, gather)).view(shape)`.

    It takes in a product with weights, and a view of each row. Any other use builds it, and from then on
    it stands for that tensor. It is no tensor itself: `reading.py` tells which functions cannot notice.
    """

    _source: Tensor
    _gather: kf.Groups
    _dim: int
    shape: torch.Size
    _copies: bool  # whether it has its own copy of each factor, since the layer may write to them meanwhile
    _weights: Tensor | None = None  # of the source's rank
    _viewed: "Message | None" = None  # whose memory this would share
    _built: Tensor | None = None

    @staticmethod
    def of(source: Tensor, gather: kf.Groups, dim: int, entries: int, copies: bool) -> "Message":
        shape = torch.Size(replace_axis(source.shape, dim, entries))
        return Message(tensors.copy(source) if copies else source, gather, dim, shape, copies)

    def reduced(self, index: kf.Groups, reduce: str) -> Tensor:
        source, weights = self._source, self._weights
        if torch.is_grad_enabled() and not self._copies:
            # PyTorch would save the messages. The program is free to write to what they were made of.
            picks, learns = reduce not in ("sum", "mean"), weights is not None and weights.requires_grad
            source = source.clone() if learns or (picks and source.requires_grad) else source
            weights = weights.clone() if picks and weights is not None else weights
        out = kf.aggregate(source, index, reduce, dim=self._dim, gather=self._gather, weights=weights)
        return out if self._keeps_rows() else out.view(index.size, *self.shape[1:])

    def is_pending(self, dim: int | None = None) -> bool:
        """Whether it is still unbuilt, with its entries along `dim`."""
        is_along = dim is None or dim in (self._dim, self._dim - self.ndim)
        return is_along and self._built is None and (self._viewed is None or self._viewed.is_pending())

    def build(self) -> Tensor:
        if self._built is None:
            if self._viewed is not None:
                self._built = self._viewed.build().view(self.shape)
            else:
                rows = kf.take(self._source, self._gather, dim=self._dim)
                self._built = rows if self._weights is None else rows * self._weights
        return self._built

    def _keeps_rows(self) -> bool:
        return self._dim > 0 or self.shape[1:] == self._source.shape[1:]

    def _times(self, factor: Any) -> "Message | None":
        if type(factor) is Message:
            factor = factor.build() if factor.shape[-1] == 1 else None
        if not (self.is_pending() and self._keeps_rows()):
            return None
        if type(factor) in (int, float) and self._weights is None:
            return replace(self, _source=self._source * factor, _viewed=None)
        if not (is_plain(factor) and factor.device == self.device and factor.ndim <= self.ndim):
            return None
        shape = (1,) * (self.ndim - factor.ndim) + factor.shape
        fits = all(have in (1, need) for have, need in zip(shape, self.shape, strict=True))
        if not (fits and factor.ndim and shape[self._dim] == self.shape[self._dim] and shape[-1] == 1):
            return None
        weights = factor if factor.ndim == self.ndim else factor.view(shape)
        if self._weights is not None:
            weights = self._weights * weights
        elif self._copies:
            weights = weights.clone()
        return replace(self, _weights=weights, _viewed=None)

    def _view(self, name: str, *arguments: Any, **options: Any) -> Any:
        shape = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments
        if self.is_pending(0) and not options and len(shape) > 1 and all(type(each) is int for each in shape):
            shape = torch.empty(self.shape, device="meta").view(shape).shape
            if shape[0] == self.shape[0]:
                source = self._source
                if self._weights is None:
                    source = source.reshape(source.shape[0], *shape[1:])
                return replace(self, _source=source, shape=shape, _viewed=self)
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
    def dtype(self) -> torch.dtype:
        own = self._source.dtype
        return own if self._weights is None else torch.promote_types(own, self._weights.dtype)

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
