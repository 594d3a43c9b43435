"""`keyfold explain`: an operator's plan for given shapes and types, on a chip that need not be present."""

import argparse
from typing import Any

import keyfold
from keyfold.backends import Unavailable
from keyfold.core.dtypes import BY_NAME
from keyfold.core.reductions import SCATTER_REDUCTIONS

_BY_ELEMENT = ("scatter", "scatter_add", "scatter_reduce")
_BY_ROW = ("index_add", "index_reduce", "scatter_add_with_sorted")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operators = parser.add_subparsers(dest="operator", required=True, metavar="OPERATOR")
    for name in ("bincount", *_BY_ELEMENT, *_BY_ROW):
        add = operators.add_parser(name, help=f"keyfold.{name}").add_argument
        add("--chip", required=True, help="such as Ascend910B1, Ascend950PR_9599 or H100")
        add("--index", required=True, type=_shape, metavar="SHAPE", help="such as 4096x1")
        add("--index-dtype", choices=BY_NAME, default="int64", metavar="TYPE", help="default: int64")
        if name == "bincount":
            add("--length", required=True, type=int, help="the number of bins")
            add("--weights", choices=BY_NAME, metavar="TYPE", help="their type; default: no weights")
            add("--dtype", choices=BY_NAME, metavar="TYPE", help="of the result")
            continue
        add("--input", required=True, type=_shape, metavar="SHAPE", help="of the target")
        add("--dtype", choices=BY_NAME, default="float32", metavar="TYPE", help="default: float32")
        add("--in-place", action="store_true", help=f"plan {name}_")
        if name == "scatter_add_with_sorted":
            add("--pos", action="store_true", help="the rows of the value are named by `pos`")
        else:
            add("--dim", type=int, default=0, help="default: 0")
        if name.endswith("reduce"):
            add("--reduce", choices=SCATTER_REDUCTIONS, required=True)
            add("--include-self", action=argparse.BooleanOptionalAction, default=True)


def _shape(text: str) -> tuple[int, ...]:
    lengths = text.split("x")
    if not all(length.isdecimal() for length in lengths):
        raise argparse.ArgumentTypeError(f"a shape is lengths joined by x, such as 4096x64, got {text!r}")
    if any(int(length) >> 63 for length in lengths):
        raise argparse.ArgumentTypeError(f"the shape {text} is too large for any device")
    return tuple(map(int, lengths))


def run(args: argparse.Namespace) -> None:
    try:
        from keyfold.backends.triton import dry_run
    except (ModuleNotFoundError, Unavailable) as missing:
        raise SystemExit(f"keyfold explain needs PyTorch and Triton: {missing}") from None
    if args.chip not in dry_run.CHIPS:
        raise SystemExit(
            f"keyfold explain: --chip must be one of {', '.join(dry_run.CHIPS)}, got {args.chip!r}"
        )
    try:
        with dry_run.planning_for(dry_run.CHIPS[args.chip]):
            print(_explain(args))
    except (TypeError, ValueError, IndexError) as refusal:
        raise SystemExit(f"keyfold explain: {refusal}") from None


def _explain(args: argparse.Namespace) -> Any:
    import torch

    def array(shape: Any, dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype))

    index = array(args.index, args.index_dtype)
    if args.operator == "bincount":
        weights = args.weights and array(args.index, args.weights)
        dtype = args.dtype and getattr(torch, args.dtype)
        return keyfold.explain(keyfold.bincount, index, weights, length=args.length, dtype=dtype)
    function, target = getattr(keyfold, args.operator + "_" * args.in_place), array(args.input, args.dtype)
    if args.operator == "scatter_add_with_sorted":
        value = array((*args.index, *args.input[1:]), args.dtype)
        return keyfold.explain(function, target, value, index, torch.empty_like(index) if args.pos else None)
    shape = args.index
    if args.operator in _BY_ROW:
        rank = len(args.input)
        shape = [index.numel() if axis == args.dim % rank else n for axis, n in enumerate(args.input)]
    mode = {name: getattr(args, name) for name in ("reduce", "include_self") if name in args}
    return keyfold.explain(function, target, args.dim, index, array(shape, args.dtype), **mode)
