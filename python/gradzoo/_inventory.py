"""The script's modules and optimizers, and a name for each of their tensors."""

import collections
import gc
import inspect
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

Kind = TypeVar("Kind")

STATISTICS = ["running_mean", "running_var"]
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# The names that a function's arguments and a loop's variables have for any model.
VAGUE = {"self", "cls", "m", "module", "p", "param", "_"}


@dataclass(frozen=True)
class Entry:
    name: str
    # The module that has it, and the outermost one around that. A bare tensor has neither.
    layer: weakref.ref[nn.Module] | None = None
    root: weakref.ref[nn.Module] | None = None
    is_statistic: bool = False
    # Under FSDP a parameter may be a plain tensor while it is gathered, and is freed again.
    is_sharded: bool = False

    def kind_of_layer(self) -> str:
        layer = self.layer and self.layer()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return "embedding"
        if isinstance(layer, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            return "linear"
        if isinstance(layer, CONVOLUTIONS):
            return "convolution"
        if isinstance(layer, TRANSPOSED):
            return "transposed convolution"
        # GPT-2's layers, in transformers.
        return "transposed linear" if type(layer).__name__ == "Conv1D" else "other"


class Inventory:
    """It keeps nothing alive. A tensor keeps the first name that it gets."""

    def __init__(self, is_of_a_script: bool) -> None:
        """A script owns all models of the process, and a block those that it trains or has a name for."""
        self._is_of_a_script = is_of_a_script
        self.entries: WeakIdKeyDictionary = WeakIdKeyDictionary()
        # Of the tensors that are gone too.
        self.names: set[str] = set()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # The parameters of which every rank should have the same.
        self.replicated: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.has_compiled_modules = False
        self._prefixes: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._taken: set[str] = set()

    def parameters(self) -> list[tuple[torch.Tensor, Entry]]:
        return [(tensor, entry) for tensor, entry in self.entries.items() if not entry.is_statistic]

    def trainable(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.entries if tensor.requires_grad]

    def find(self, tensors: Iterable[torch.Tensor]) -> None:
        """Names these tensors, and if any is new also all others that the script's modules have."""
        unknown = [tensor for tensor in tensors if tensor not in self.entries]
        if not unknown:
            return
        variables = _variables()
        self._scan(variables, set(map(id, unknown)))
        for tensor in unknown:
            if tensor not in self.entries:
                self._add(tensor, Entry(self._free(variables.get(id(tensor), "tensor"), self.names)))

    def find_optimizers(self) -> None:
        self.optimizers.update(own for own in _instances(torch.optim.Optimizer) if "param_groups" in vars(own))

    def _scan(self, variables: dict[int, str], wanted: set[int]) -> None:
        # Modules that are only waiting to be collected are not the script's any more.
        gc.collect()
        modules = [own for own in _instances(nn.Module) if "_modules" in vars(own)]
        self.find_optimizers()
        for module in modules:
            self.has_compiled_modules |= "_orig_mod" in module._modules
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self._note_replicas(module)

        children = {id(child) for module in modules for child in module._modules.values()}
        roots = [module for module in modules if id(module) not in children and _count(module)]
        if not self._is_of_a_script:
            roots = [root for root in roots if id(root) in variables or wanted.intersection(map(id, root.parameters()))]
        # The largest first, so that it names what it shares with another.
        roots.sort(key=lambda root: (-_count(root), _label(root, variables)))
        for root in roots:
            if all(tensor in self.entries for tensor in root.parameters()):
                continue
            model = _layers(root)[-1]
            if model not in self._prefixes:
                is_alone = len(roots) == 1 and not self.names
                self._prefixes[model] = "" if is_alone else self._free(_label(root, variables), self._taken) + "."
                self._taken.add(self._prefixes[model].rstrip("."))
            self._add_model(model, self._prefixes[model])

    def _add_model(self, model: nn.Module, prefix: str) -> None:
        is_sharded = any(kind.__name__ == "FSDPModule" for own in model.modules() for kind in type(own).__mro__)
        for path, layer in model.named_modules():
            statistics = [(name, layer._buffers.get(name)) for name in STATISTICS]
            for field, tensor in [*layer._parameters.items(), *statistics]:
                if tensor is not None and tensor not in self.entries and not nn.parameter.is_lazy(tensor):
                    name = prefix + f"{path}.{field}".lstrip(".").replace("_orig_mod.", "")
                    is_statistic = field not in layer._parameters
                    owners = weakref.ref(layer), weakref.ref(model)
                    self._add(tensor, Entry(self._free(name, self.names), *owners, is_statistic, is_sharded))

    def _add(self, tensor: torch.Tensor, entry: Entry) -> None:
        self.entries[tensor] = entry
        self.names.add(entry.name)

    def _note_replicas(self, wrapper: nn.parallel.DistributedDataParallel) -> None:
        if torch.distributed.is_initialized() and wrapper.process_group.size() == torch.distributed.get_world_size():
            for name, tensor in wrapper.module.named_parameters():
                self.replicated[tensor] = name not in wrapper.parameters_to_ignore

    @staticmethod
    def _free(name: str, taken: set[str]) -> str:
        free, number = name, 1
        while free in taken:
            number += 1
            free = f"{name}_{number}"
        return free


def leaves(losses: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters that the graphs of these losses end in."""
    waiting = collections.deque(loss.grad_fn for loss in losses if isinstance(loss, torch.Tensor))
    seen, found = set(), []
    while waiting:
        node = waiting.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting.extend(source for source, _ in node.next_functions)
        if type(node).__name__ == "AccumulateGrad" and isinstance(node.variable, nn.Parameter):
            found.append(node.variable)
    return found


def frames() -> Iterator[types.FrameType]:
    """From the caller's outward."""
    frame = sys._getframe(1)
    while frame.f_back:
        yield frame
        frame = frame.f_back
    yield frame


def _instances(kind: type[Kind]) -> list[Kind]:
    # `isinstance` would wake lazy objects up.
    return [own for own in gc.get_objects() if issubclass(type(own), kind)]


def _count(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())


def _layers(root: nn.Module) -> list[nn.Module]:
    """The wrappers for ranks and for compiling that `root` consists of, and last the model inside them."""
    is_parallel = isinstance(root, nn.parallel.DistributedDataParallel | nn.DataParallel)
    inner = root._modules.get("module" if is_parallel else "_orig_mod")
    return [root] if inner is None else [root, *_layers(inner)]


def _label(root: nn.Module, variables: dict[int, str]) -> str:
    layers = _layers(root)
    return next((variables[id(own)] for own in layers if id(own) in variables), type(layers[-1]).__name__)


def _variables() -> dict[int, str]:
    """What the script calls its objects, by their ids. The outermost function and the first name win."""
    names: dict[int, str] = {}
    for frame in reversed(list(frames())):
        if not frame.f_globals.get("__name__", "").startswith(("gradzoo", "torch.")):
            for name, value in _locals(frame):
                if name not in VAGUE and issubclass(type(value), nn.Module | torch.Tensor):
                    names.setdefault(id(value), name)
    return names


def _locals(frame: types.FrameType) -> list[tuple[str, object]]:
    found = frame.f_locals
    items = list(found.items())
    # Before Python 3.13 this is a copy that the frame keeps, so `del model` would free nothing. It is shared with
    # `locals()`, and is ours to empty if only the frame, this variable and the argument below refer to it.
    if isinstance(found, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(found) == 3:
        found.clear()
    return items
