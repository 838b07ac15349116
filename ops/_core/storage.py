"""Whether a tensor's memory is there. Kernels take raw pointers, and FSDP, for one, frees storages under tensors."""

from torch import Tensor


def needed_bytes(tensor: Tensor) -> int:
    """The size of the smallest storage that holds all elements."""
    if not tensor.numel():
        return 0
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize


def is_backed(tensor: Tensor) -> bool:
    """Every call asks this of each tensor, so the usual cases are worked out on their own."""
    if not tensor.is_contiguous():
        return tensor.untyped_storage().nbytes() >= needed_bytes(tensor)
    if start := tensor.storage_offset():
        return tensor.untyped_storage().nbytes() >= tensor.nbytes + start * tensor.itemsize or not tensor.numel()
    return tensor.untyped_storage().nbytes() >= tensor.nbytes


def check(op: str, name: str, tensor: Tensor, needed: int | None = None) -> None:
    held = tensor.untyped_storage().nbytes()
    if not (is_backed(tensor) if needed is None else held >= needed):
        raise RuntimeError(
            f"{op}: {name} has shape {list(tensor.shape)}, which needs a storage of {needed or needed_bytes(tensor)} "
            f"bytes, but its storage has {held}; it has been freed or shrunk, as FSDP does between uses"
        )
