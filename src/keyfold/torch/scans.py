"""Products of all the terms of a group but one, with no division, so that every derivative is exact."""

import torch
from torch import Tensor

from keyfold.torch import steps


def others(terms: Tensor, dim: int, keys: Tensor) -> Tensor:
    """For each term, the product of the others with its key. A term with the key 0 is alone."""
    keys, order = keys.sort(dim=dim, stable=True)
    terms = terms.gather(dim, order)
    products = _before(terms, dim, keys) * _before(terms.flip(dim), dim, keys.flip(dim)).flip(dim)
    return products.gather(dim, order.argsort(dim))


def _before(terms: Tensor, dim: int, keys: Tensor) -> Tensor:
    """The product of the earlier terms in each run of equal keys, over a span that doubles."""
    count = terms.shape[dim]
    places = steps.along(torch.arange(count, device=keys.device), dim, keys.ndim)

    def reaches(span: int) -> Tensor:
        return (places >= span) & (keys != 0) & (keys.roll(span, dim) == keys)

    products, span = torch.where(reaches(1), terms.roll(1, dim), 1), 1
    while span < count and steps.possibly(within := reaches(span)):
        products = products * torch.where(within, products.roll(span, dim), 1)
        span *= 2
    return products
