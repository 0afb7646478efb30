"""The relative errors of sums and of split operands, as measured on normally distributed data."""

from graphconv.devices import Device

# An fp32 sum that rounds to nearest errs by this much, times the root of its length.
SUM_ERROR = 1.8e-8

# What hi + lo loses of both operands, with the dropped lo·lo product.
SPLIT_ERROR = 7e-8

# Tensor cores truncate, so their sums drift towards zero. Per term, on an H100:
_TENSOR_CORE_DRIFT = 1.2e-9


def truncations(terms: float, device: Device) -> float:
    """A sum's length in an H100's terms: earlier GPUs truncate after every 8 terms instead of every 16."""
    return terms if device.compute_capability >= (9, 0) else 2 * terms


def tensor_core_drift(terms: float, device: Device) -> float:
    return _TENSOR_CORE_DRIFT * truncations(terms, device)
