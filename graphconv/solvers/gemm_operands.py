"""The forms in which implicit GEMM takes its operands, and the steps that put a tensor into one."""

from enum import StrEnum

from graphconv.devices import Device
from graphconv.dtypes import DType
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.implicit_gemm import Operand
from graphconv.nodes.operand_pack import CHUNK, OperandPack
from graphconv.nodes.range_scan import RangeScan, parts_per_sample
from graphconv.sizes import round_up
from graphconv.solvers.base import Site
from graphconv.solvers.rearranging import dense_samples
from graphconv.tensors import TensorSpec


class OperandForm(StrEnum):
    FP16 = "fp16"  # float16 as it is, or float32 scaled and rounded
    BF16 = "bf16"
    SPLIT = "split"  # float32 scaled, as a high and a low fp16 half
    # Held in fp16, which is exact and can be transposed on its way to the tensor cores, as bytes cannot.
    INT8 = "int8"

    @property
    def dtype(self) -> DType:
        return DType.BFLOAT16 if self is OperandForm.BF16 else DType.FLOAT16


FORMS = {
    DType.FLOAT32: (OperandForm.SPLIT, OperandForm.FP16),
    DType.FLOAT16: (OperandForm.FP16,),
    DType.BFLOAT16: (OperandForm.BF16,),
    DType.INT8: (OperandForm.INT8,),
}


def packed_spec(source: TensorSpec, groups: int, form: OperandForm) -> TensorSpec:
    outer, channels, *space = source.shape
    group_length = round_up(channels // groups, CHUNK) * (2 if form is OperandForm.SPLIT else 1)
    return TensorSpec.activations((outer, groups * group_length, *space), form.dtype, channels_last=True)


def prepare_operand(
    site: Site, role: str, source: Buffer, form: OperandForm, device: Device, *, groups: int, one_scale: bool
) -> tuple[Operand, list[Step]]:
    """A tensor that already has the form is used in place. Scales are per sample, unless `one_scale`."""
    spec = packed_spec(source.spec, groups, form)
    if (spec.shape, spec.dtype) == (source.spec.shape, source.spec.dtype) and spec.lies_like(
        source.spec.strides
    ):
        return Operand(source), []

    steps: list[Step] = []
    peaks = exponents = None
    if source.spec.dtype is DType.FLOAT32:
        if not one_scale:
            source, steps = dense_samples(site, role, source, device)
        scanned = source.view((1, source.spec.size), (source.spec.size, 1)) if one_scale else source
        peaks_shape = (scanned.spec.shape[0], parts_per_sample(scanned.spec, device.processors))
        peaks = site.new_buffer(f"{role}_peaks", TensorSpec.dense(peaks_shape, DType.FLOAT32))
        exponents = site.new_buffer(f"{role}_scales", TensorSpec.dense(spec.shape[:1], DType.INT32))
        steps.append(Step.whole(RangeScan(operation=site.operation, label=role, x=scanned, peaks=peaks)))
    pack = OperandPack(
        operation=site.operation,
        label=role,
        source=source,
        packed=site.new_buffer(f"{role}_packed", spec),
        groups=groups,
        split=form is OperandForm.SPLIT,
        peaks=peaks,
        exponents=exponents,
    )
    return Operand(pack.packed, exponents), [*steps, Step.whole(pack)]
