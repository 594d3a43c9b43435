"""All that keyfold assumes of PyG's insides: where it prepares edges, gathers rows and reduces them.

TorchScript compiles none of the methods that are replaced here, and is shown the original functions.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.backends import Unavailable
from keyfold.core import settings
from keyfold.core.reductions import REDUCTIONS
from keyfold.prepared.calls import under_dynamo
from keyfold.torch import report
from keyfold.torch.groupings import grouped
from keyfold.torch.pyg import edges, reading
from keyfold.torch.pyg.message import Message, is_plain

LEAST_EDGES = 1024  # with 64 columns, fusing costs 5% at 500 edges and gains 10% at 2000

_REDUCTIONS = {
    "SumAggregation": "sum",
    "MeanAggregation": "mean",
    "MinAggregation": "amin",
    "MaxAggregation": "amax",
}
_SIGNATURES = {
    "nn.MessagePassing._index_select_safe": "self src index",
    "nn.MessagePassing.aggregate": "self inputs index ptr dim_size",
    "nn.aggr.Aggregation.__call__": "self x index ptr dim_size dim kwargs",
    "utils.softmax": "src index ptr num_nodes dim",
    "utils.remove_self_loops": "edge_index edge_attr",
    "nn.conv.gcn_conv.gcn_norm": "edge_index edge_weight num_nodes improved add_self_loops flow dtype",
    **{f"nn.aggr.{name}.forward": "self x index ptr dim_size dim" for name in _REDUCTIONS},
}
_LAYER_HOOKS = tuple(
    f"_{step}_forward{when}_hooks" for step in ("message", "aggregate") for when in ("_pre", "")
)
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks = operator.itemgetter(*_MODULE_HOOKS)
_global_hooks = operator.itemgetter(*(f"_global{name}" for name in _MODULE_HOOKS))
# PyG words the error of a bad index, and the routed operators report a GPU without Triton.
_LEFT_TO_PYG = (IndexError, Unavailable)
_MESSAGES = "PyG's messages"
_COLLECTORS = frozenset(("_index_select", "_lift", "_collect", "collect", "edge_collect"))


def apply(undo: ExitStack) -> None:
    pyg = sys.modules["torch_geometric"]
    nn = sys.modules["torch_geometric.nn"]
    found = {"nn": nn, "utils": pyg.utils}
    if any(_parameters(found, path) != names for path, names in _SIGNATURES.items()):
        report.handed_back(_MESSAGES, f"keyfold does not know the insides of PyG {pyg.__version__}")
        return
    layer, kinds = nn.MessagePassing, {getattr(nn.aggr, name): how for name, how in _REDUCTIONS.items()}
    undo.callback(setattr, layer, "_index_select_safe", layer._index_select_safe)
    layer._index_select_safe = _gathering(layer, kinds)
    for kind, how in kinds.items():
        kind.__call__ = _reducing(kind, how)
        undo.callback(delattr, kind, "__call__")
    loops, norm, softmax = pyg.utils.remove_self_loops, nn.conv.gcn_conv.gcn_norm, pyg.utils.softmax
    pairs = [
        (loops, edges.remembering(loops, LEAST_EDGES)),
        (norm, edges.remembering(norm, 1)),
        (softmax, _normalizing(softmax)),
    ]
    _rebind(pairs)
    undo.callback(_rebind, [pair[::-1] for pair in pairs])
    undo.callback(edges.cache.kept.clear)


def _parameters(modules: dict[str, Any], path: str) -> str | None:
    first, *rest = path.split(".")
    function = functools.reduce(lambda owner, name: getattr(owner, name, None), rest, modules[first])
    return " ".join(inspect.signature(function).parameters) if callable(function) else None


def _rebind(pairs: list[tuple[Any, Any]]) -> None:
    """Replace the first function of each pair. Every module that uses one has imported it by name."""
    for names in [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]:
        for old, new in pairs:
            if names.get(name := old.__name__) is old:
                names[name] = new


def _is_large(index: Any) -> bool:
    """Exact sums must not depend on the size of a batch, which a change of method would make them do."""
    entries = index.numel() if isinstance(index, Tensor) and not is_dynamo_compiling() else None
    return type(entries) is int and entries >= (1 if settings.all_exact else LEAST_EDGES)


def _fits(src: Any, index: Any, dim: int) -> bool:
    """Whether keyfold would read these as PyTorch does."""
    is_known = type(index) is Tensor or type(index).__module__ == "torch_geometric.index"
    return (
        is_known
        and index.ndim == 1
        and index.dtype in (torch.int64, torch.int32)
        and index.device == src.device
        and (index.is_cpu or index.is_cuda)
        and -src.ndim <= dim < src.ndim
        and 0 not in src.shape
    )


def _groups(index: Tensor, size: Any) -> kf.Groups | None:
    """The `Groups` of an index, or None if the call is to stay PyG's."""
    try:
        return grouped(tensors.plain(index, "index"), size) if type(size) is int else None
    except _LEFT_TO_PYG:
        return None


def _is_bare(module: Any) -> bool:
    """Whether a call of the module runs its class's `forward` and nothing else."""
    own = vars(module)
    return not ("forward" in own or any(_own_hooks(own)) or any(_global_hooks(vars(torch.nn.modules.module))))


def _gathering(base: Any, kinds: dict[type, str]) -> Callable[..., Any]:
    original = base._index_select_safe

    def is_unobserved(layer: Any) -> bool:
        """Whether the messages would go straight from `message` to a reduction that can take them."""
        reduction, own = layer.aggr_module, vars(layer)
        return (
            type(reduction) in kinds
            and type(layer).aggregate is base.aggregate
            and not ("aggregate" in own or "message" in own or "update" in own)
            and not own.get("_explain", True)
            and not any(own.get(name, True) for name in _LAYER_HOOKS)
            and _is_bare(reduction)
        )

    def _index_select_safe(layer: Any, src: Any, index: Any) -> Any:
        if not _is_large(index) or under_dynamo():
            return original(layer, src, index)
        dim = layer.node_dim
        gather = _groups(index, src.shape[dim]) if is_plain(src) and _fits(src, index, dim) else None
        if gather is None:
            return original(layer, src, index)
        dim %= src.ndim
        caller = _caller(sys._getframe(1), base)
        if dim < src.ndim - 1 and caller != "edge_updater":
            if caller != "propagate":
                report.handed_back(_MESSAGES, "they are gathered by code that keyfold does not know")
            elif not is_unobserved(layer):
                report.handed_back(_MESSAGES, "the layer has hooks, an explainer or another aggregation")
            elif (text := _read(type(layer).message, type(layer).update)).defers:
                return Message.of(src, gather, dim, index.shape[0], text.may_write)
            else:
                report.handed_back(_MESSAGES, f"{type(layer).__name__} may do more than weigh them")
        report.took("PyG's gather")
        return kf.take(src, gather, dim=dim)

    return _index_select_safe


def _caller(frame: FrameType | None, base: Any) -> str | None:
    """The function of PyG's that the rows are for, as written or as generated for a class of layers."""
    while frame:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        is_generated = module.endswith(("_propagate", "_edge_updater")) and "CollectArgs" in frame.f_globals
        if not (is_generated or module == base.__module__):
            break
        if name not in _COLLECTORS:
            return name
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=1024)
def _read(message: Any, update: Any) -> reading.Reading:
    if type(message) is type(update) is FunctionType and not reading.gathered_names(inspect.unwrap(update)):
        return reading.read(message)
    return reading.Reading(False)


def _reducing(kind: type, how: str) -> Callable[..., Any]:
    original, is_linear = kind.__call__, REDUCTIONS[how].is_linear

    def __call__(
        self: Any,
        x: Any,
        index: Any = None,
        ptr: Any = None,
        dim_size: Any = None,
        dim: int = -2,
        **rest: Any,
    ) -> Any:
        if type(x) is Message:
            if x.is_pending(dim) and _fits(x, index, dim) and (groups := _groups(index, dim_size)):
                report.took("PyG's messages, fused")
                return x.reduced(groups, how)
            report.handed_back(_MESSAGES, "the layer has built them")
            x = x.build()
        # One call in place of PyG's several. A least or greatest term would share its gradient otherwise.
        may_take = is_linear and type(self) is kind and ptr is None and not rest
        if may_take and type(dim_size) is int and is_plain(x) and _fits(x, index, dim) and _is_bare(self):
            try:
                out = kf.aggregate(x, index, how, size=dim_size, dim=dim, invalid="assert")
            except (*_LEFT_TO_PYG, ValueError):
                pass
            else:
                report.took("PyG's aggregation")
                return out
        return original(self, x, index=index, ptr=ptr, dim_size=dim_size, dim=dim, **rest)

    return __call__


def _is_autocast(src: Tensor) -> bool:
    """Whether PyG's softmax would give float32 for half precision."""
    return src.is_cuda and src.itemsize < 4 and torch.is_autocast_enabled("cuda")


def _softmax_keys(src: Tensor, index: Any, ptr: Any, size: Any, dim: int) -> tuple[Any, int] | None:
    """With the number of groups. As in PyG, offsets overrule an index."""
    if ptr is not None:
        if not (_fits(src, ptr, dim) and ptr.is_cpu and len(ptr)):  # a device would have to be waited for
            return None
        covers = ptr[0] == 0 and ptr[-1] == src.shape[dim] and (ptr.diff() >= 0).all()
        return (kf.segments(ptr), len(ptr) - 1) if covers else None
    if not (_fits(src, index, dim) and index.shape[0] == src.shape[dim]):
        return None
    size = max(int(index.max()) + 1, 0) if size is None else size
    return (index, size) if type(size) is int else None


def _normalizing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def softmax(src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0) -> Any:
        if is_plain(src) and report.is_on and not _is_autocast(src):
            try:
                if found := _softmax_keys(src, index, ptr, num_nodes, dim):
                    out = kf.softmax(src, found[0], size=found[1], dim=dim, invalid="assert")
                    report.took("PyG's softmax")
                    return out
            except _LEFT_TO_PYG:
                pass
        return original(src, index, ptr, num_nodes, dim)

    softmax.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return softmax
