"""The weight gradient by staged Winograd: x becomes V, dy becomes D, and M = Dᵀ V sums over the tiles."""

from dataclasses import replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.gemm.batched_gemm import BatchedGemm
from graphconv.nodes.winograd.input_transform import WinogradInput
from graphconv.nodes.winograd.range_scan import RangeScan, parts_per_sample
from graphconv.nodes.winograd.weight_gradient import WinogradWeightGradient
from graphconv.numerics.summation import run_length
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.keeping import CHANNEL_MULTIPLE
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.solvers.base import ConvBuffers
from graphconv.solvers.winograd import cpu
from graphconv.solvers.winograd.gemm_engines import GemmEngine

# The most tiles in a GPU's chunk, past which the sum's own error would outweigh the domain's.
# An fp16 M is not offered: no scale known beforehand both holds the worst sum and keeps a usual one's bits.
_LONGEST_CHUNK = {Domain.FP32: 512, Domain.SPLIT: 1024, Domain.FP16_M32: 16384}
# Shorter chunks keep more multiprocessors busy, until their products cost more to write than to compute.
_SHORTEST_CHUNK = 256
_CHUNK_MULTIPLE = 8
_GEMM_TILE = 128


def domains(device: Device) -> tuple[Domain, ...]:
    return tuple(_LONGEST_CHUNK) if device.is_gpu else (Domain.FP32,)


def summed_run(problem: ConvProblem, tiling: Tiling, domain: Domain, device: Device) -> int:
    """How many tiles go into one accumulator. On a GPU that is a chunk."""
    if not device.is_gpu:
        return run_length(1, tiling.tiles)
    rows, columns = problem.group_out_channels, tiling.pieces * problem.group_in_channels
    blocks = tiling.positions * problem.groups * ceil_div(rows, _GEMM_TILE) * ceil_div(columns, _GEMM_TILE)
    # A second wave that is mostly empty takes as long as the first, and two chunks make three half ones.
    has_thin_wave = device.processors < blocks <= 1.5 * device.processors
    for_parallelism = min(
        2 if has_thin_wave else device.processors // blocks, tiling.tiles // _SHORTEST_CHUNK
    )
    chunks = max(ceil_div(tiling.tiles, _LONGEST_CHUNK[domain]), for_parallelism)
    return round_up(ceil_div(tiling.tiles, chunks), _CHUNK_MULTIPLE)


def arrange(
    conv: ConvBuffers, tiling: Tiling, domain: Domain, engine: GemmEngine, device: Device
) -> list[Step]:
    if device.is_gpu:
        return _gpu_steps(conv, tiling, domain, engine, device)
    return cpu.weight_gradient(conv, tiling, device)


def _gpu_steps(
    conv: ConvBuffers, tiling: Tiling, domain: Domain, engine: GemmEngine, device: Device
) -> list[Step]:
    chunk_rows = summed_run(conv.problem, tiling, domain, device)
    chunks, groups = ceil_div(tiling.tiles, chunk_rows), conv.problem.groups
    nodes: list[Node] = []

    def transformed(name: str, role: str, tensor: Buffer, pieces: int) -> WinogradInput:
        columns = pieces * round_up(tensor.spec.shape[1] // groups, CHANNEL_MULTIPLE)
        shape = (tiling.positions, groups, chunks * domain.parts * chunk_rows, columns)
        node = _transform(conv, tiling, domain, name, role, TensorSpec.dense(shape, domain.operand_dtype))
        if domain.is_scaled:
            scan = whole_scan(conv, name, node.label, tensor, device)
            scales = conv.new_buffer(f"{name}_scales", TensorSpec.dense((chunks * chunk_rows,), DType.INT32))
            nodes.append(scan)
            node = replace(node, sample_peaks=scan.peaks, tile_exponents=scales)
        node = replace(node, chunk_rows=chunk_rows)
        nodes.append(node)
        return node

    def by_chunk(buffer: Buffer) -> Buffer:
        depth, columns = domain.parts * chunk_rows, buffer.spec.shape[3]
        shape = (tiling.positions, groups * chunks, depth, columns)
        return buffer.view(shape, TensorSpec.dense(shape, domain.operand_dtype).strides)

    of_x = transformed("V", "input", conv.x, tiling.pieces)
    of_dy = transformed("D", "gradient", conv.y, 1)
    gemm = _sum_over_tiles(conv, by_chunk(of_dy.v), by_chunk(of_x.v))
    output = WinogradWeightGradient(
        operation=conv.operation,
        tiling=tiling,
        domain=domain,
        m=gemm.m,
        dw=conv.w,
        chunks=chunks,
        input_exponents=of_x.tile_exponents,
        gradient_exponents=of_dy.tile_exponents,
    )
    return [*map(Step.whole, nodes), Step(engine.nodes(conv, gemm), gemm.extent), Step.whole(output)]


def whole_scan(conv: ConvBuffers, name: str, label: str, tensor: Buffer, device: Device) -> RangeScan:
    """For one scale over all samples."""
    whole = tensor.view((1, tensor.spec.size), (tensor.spec.size, 1))
    parts = parts_per_sample(whole.spec, device.processors)
    peaks = conv.new_buffer(f"{name}_peaks", TensorSpec.dense((1, parts), DType.FLOAT32))
    return RangeScan(operation=conv.operation, label=label, x=whole, peaks=peaks)


def _transform(
    conv: ConvBuffers, tiling: Tiling, domain: Domain, name: str, role: str, target: TensorSpec
) -> WinogradInput:
    return WinogradInput(
        operation=conv.operation,
        label="x" if role == "input" else "dy",
        tiling=tiling,
        domain=domain,
        role=role,
        x=conv.x if role == "input" else conv.y,
        v=conv.new_buffer(name, target),
        tile_exponents=None,
        sample_peaks=None,
    )


def _sum_over_tiles(conv: ConvBuffers, d: Buffer, v: Buffer) -> BatchedGemm:
    left, right = _transposed(d), _transposed(v)
    m = conv.new_buffer("M", TensorSpec.dense((*left.spec.shape[:3], right.spec.shape[2]), DType.FLOAT32))
    return BatchedGemm(
        operation=conv.operation, v=left, u=right, m=m, rows=m.spec.shape[2], factor=1.0, by_matrix=True
    )


def _transposed(stack: Buffer) -> Buffer:
    shape, strides = (
        [values[axis] for axis in (0, 1, 3, 2)] for values in (stack.spec.shape, stack.spec.strides)
    )
    return stack.view(shape, strides)
