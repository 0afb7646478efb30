"""The forms in which implicit GEMM takes its operands, and the steps that put a tensor into one."""

from dataclasses import replace
from enum import StrEnum

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.sizes import round_up
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.gemm.implicit_gemm import Operand
from graphconv.nodes.gemm.operand_pack import CHUNK, FAST_POINTS, OperandPack, OperandRepair, PackGrid
from graphconv.nodes.launch.guessed_scale import Guesses
from graphconv.nodes.launch.tensor_maps import images_strides
from graphconv.nodes.pointwise.transposing_copy import Transposition
from graphconv.solvers.base import ConvBuffers
from graphconv.solvers.operands.rearranging import copy_step


class OperandForm(StrEnum):
    FP16 = "fp16"  # float16 as it is, or float32 scaled and rounded
    BF16 = "bf16"
    SPLIT = "split"  # float32 scaled, as a high and a low fp16 half
    # Held in fp16, which is exact and can be transposed on its way to the tensor cores, as bytes cannot.
    INT8 = "int8"
    TF32 = "tf32"  # float32 as it is, in whole chunks: half the rate, but no pass to pack it. Hopper only.

    @property
    def dtype(self) -> DType:
        return {OperandForm.BF16: DType.BFLOAT16, OperandForm.TF32: DType.FLOAT32}.get(self, DType.FLOAT16)


FORMS: dict[DType, tuple[OperandForm, ...]] = {
    DType.FLOAT32: (OperandForm.SPLIT, OperandForm.FP16),
    DType.FLOAT16: (OperandForm.FP16,),
    DType.BFLOAT16: (OperandForm.BF16,),
    DType.INT8: (OperandForm.INT8,),
}


def packed_spec(source: TensorSpec, groups: int, form: OperandForm) -> TensorSpec:
    outer, channels, *space = source.shape
    group_length = round_up(channels // groups, CHUNK) * (2 if form is OperandForm.SPLIT else 1)
    return TensorSpec.activations((outer, groups * group_length, *space), form.dtype, channels_last=True)


def counted_chunks(source: TensorSpec, groups: int, form: OperandForm) -> int:
    """The most that a kernel counts. Channels-first, it takes chunks in pairs and points in sets."""
    chunks, points = packed_spec(source, groups, form).shape[1] // CHUNK, source.size // source.shape[1]
    return chunks * points if source.channels_last else round_up(chunks, 2) * round_up(points, FAST_POINTS)


def prepare_operand(
    conv: ConvBuffers,
    role: str,
    source: Buffer,
    form: OperandForm,
    device: Device,
    *,
    groups: int,
    one_scale: bool,
    map_grid: Shape | None = None,
) -> tuple[Operand, list[Step]]:
    """A tensor that already has the form is used in place. Scales are per sample, unless `one_scale`.

    It may have gaps if it is read through a tensor map, which counts its points as `map_grid`.
    """
    spec = packed_spec(source.spec, groups, form)
    has_form = (spec.shape, spec.dtype) == (source.spec.shape, source.spec.dtype)
    if has_form and (
        spec.lies_like(source.spec.strides) or (map_grid and images_strides(source.spec, map_grid))
    ):
        return Operand(source), []

    packed = conv.new_buffer(f"{role}_packed", spec)
    if form is OperandForm.TF32 or (has_form and Transposition(source.spec, spec).pays):
        return Operand(packed), [copy_step(conv, role, source, packed, device)]

    samples = spec.shape[0]
    grid = PackGrid(source.spec, groups, 1 if one_scale else samples, device.processors)
    pack = OperandPack(
        operation=conv.operation,
        label=role,
        source=source,
        packed=packed,
        grid=grid,
        split=form is OperandForm.SPLIT,
    )
    if source.spec.dtype is not DType.FLOAT32:
        return Operand(pack.packed), [Step.whole(pack)]

    pack = replace(pack, guesses=Guesses.new(conv.new_buffer, role, grid.scopes, grid.parts))
    exponents = conv.new_buffer(f"{role}_scales", TensorSpec.dense((samples,), DType.INT32))
    repair = OperandRepair(operation=conv.operation, label=role, pack=pack, exponents=exponents)
    return Operand(pack.packed, exponents), [Step.whole(pack), Step.whole(repair)]
