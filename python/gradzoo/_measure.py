"""The few numbers that the judge takes from a tensor. Each is reduced on the tensor's device.

A place counts the elements in row-major order, and a complex number counts as two.
"""

import math

import torch

# A prime, so that the rows of a matrix do not line up with the columns of the hash.
COLUMNS = 257
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The most elements of which a copy is made at once.
PIECE = 1 << 22


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether this process has all of its values, which is not so under FSDP or DeepSpeed."""
    is_plain = type(tensor.detach()) is torch.Tensor and not tensor.is_meta
    is_sharded = any(hasattr(tensor, mark) for mark in ["_fsdp_flattened", "ds_id", "_hp_mapping"])
    if not is_plain or is_sharded or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return tensor.layout != torch.strided or tensor.untyped_storage().nbytes() > 0


def gradient(weight: torch.Tensor) -> torch.Tensor | None:
    return weight.grad


def requires_grad(weight: torch.Tensor) -> bool:
    return weight.requires_grad


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), tensor._version


def float_type(tensor: torch.Tensor) -> str:
    return str(tensor.real.dtype if tensor.is_complex() else tensor.dtype)


def norm(tensor: torch.Tensor) -> float:
    values = _flat(tensor.coalesce().values() if tensor.is_sparse else tensor)
    if values.element_size() >= 4:
        size = float(torch.linalg.vector_norm(values))
        if 0 < size < math.inf:
            return size
    # The squares may have left the type's range.
    largest = max((float(piece.float().abs().max()) for piece in _pieces(values)), key=_nan_first, default=0.0)
    if not 0 < largest < math.inf:
        return largest
    return largest * math.hypot(*(float(torch.linalg.vector_norm(own.float() / largest)) for own in _pieces(values)))


def fingerprint(tensor: torch.Tensor) -> int:
    """A hash of its bits, which is the same in every process."""
    values = _flat(tensor).contiguous()
    bits = values.view(INTEGERS[values.element_size()])
    whole = len(bits) - len(bits) % COLUMNS
    sums = bits[:whole].view(-1, COLUMNS).sum(0, dtype=bits.dtype).tolist() if whole else []
    return hash((*sums, *bits[whole:].tolist()))


def pick(tensor: torch.Tensor, places: list[int]) -> list[float]:
    values = _flat(tensor)
    return values[torch.tensor(places, dtype=torch.int64, device=values.device)].tolist()


def peaks(tensor: torch.Tensor, stretches: int) -> list[int]:
    """The place of the largest element in each of at most so many stretches."""
    values = _flat(tensor)
    if len(values) <= stretches:
        return list(range(len(values)))
    stretch = -(-len(values) // stretches)
    whole = len(values) - len(values) % stretch
    rows = values[:whole].reshape(-1, stretch).split(max(1, PIECE // stretch))
    offsets = [offset for own in rows for offset in own.abs().argmax(1).tolist()]
    if whole < len(values):
        offsets.append(int(values[whole:].abs().argmax()))
    return [index * stretch + offset for index, offset in enumerate(offsets)]


def reach(tensor: torch.Tensor) -> list[list[bool]] | None:
    """For each axis, whether each index has an element that is not zero. None if all have."""
    is_reached = _dense(tensor) != 0
    if is_reached.ndim == 0 or is_reached.all():
        return None
    axes = [is_reached.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(is_reached.shape)]
    return None if all(axis.all() for axis in axes) else [axis.tolist() for axis in axes]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    dense = _dense(tensor)
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def _pieces(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return values.split(PIECE) if len(values) else ()


def _nan_first(value: float) -> tuple[bool, float]:
    return math.isnan(value), value
