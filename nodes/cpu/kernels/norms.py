"""The statistics of norms."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.elements import Access, stored_type, widened
from graphconv.nodes.cpu.code.language import (
    DOUBLE,
    Type,
    Value,
    Variable,
    Word,
    constant,
    entry,
    first_lanes,
    intrinsic,
    least,
    load,
    loop,
    multiply_add,
    select,
    store,
    sum_of_lanes,
    vectors,
)
from graphconv.nodes.cpu.code.records import Call, as_double, read
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES
from graphconv.nodes.norms.channel_moments import ChannelMoments
from graphconv.nodes.norms.norm_coefficients import NormCoefficients


class _Moments(NamedTuple):
    x: Word
    means: Word
    variances: Word
    strides: tuple[Word, Word, Word]
    channels: Word
    points: Word
    part_points: Word
    parts: Word


def moments_call(node: ChannelMoments) -> Call:
    x = node.x.spec
    (_, channels, points), (sample_step, channel_step, point_step) = x.shape, x.byte_strides
    job = _Moments(
        node.x, node.means, node.variances, (sample_step, channel_step, point_step),
        channels, points, node.part_points, node.means.spec.shape[1],
    )  # fmt: skip
    across = channels > 1 and x.strides[1] == 1
    return Call(_moments(Access.of(x.dtype, channel_step if across else point_step), across), job)


@routine
def _moments(
    access: Access, across_channels: bool, /, own: Value, addresses: Value, start: Value, count: Value
) -> None:
    job = read(_Moments, own)
    sample_step, channel_step, point_step = job.strides
    means, variances = entry(addresses, job.means), entry(addresses, job.variances)
    for unit in loop(start, start + count):
        sample, part = divmod(unit, job.parts)
        points = least(job.points - part * job.part_points, job.part_points)
        first = entry(addresses, job.x) + sample * sample_step + part * job.part_points * point_step
        channels = (
            vectors(job.channels, LANES)
            if across_channels
            else ((each, None) for each in loop(0, job.channels))
        )
        for channel, some in channels:
            x = first + channel * channel_step

            def distances(
                mean: Value, x: Value = x, some: Value | None = some, points: Value = points
            ) -> Iterator[Value]:
                if across_channels:
                    for point in loop(0, points):
                        yield access.read(x + point * point_step, channel_step, LANES, some) - mean
                    return
                for point, rest in vectors(points, LANES):
                    distance = access.read(x + point * point_step, point_step, LANES, rest) - mean
                    yield distance if rest is None else select(first_lanes(rest, LANES), distance, 0)

            found = mean_and_variance(distances, points, Type("float", LANES * across_channels))
            for table, value in zip((means, variances), found, strict=True):
                store(table + (unit * job.channels + channel) * FLOAT_BYTES, value, some)


def mean_and_variance(
    distances: Callable[[Value], Iterator[Value]], points: Value, result: Type
) -> tuple[Value, Value]:
    """In two passes: for a rough mean, and for the distances from that."""
    mean, share = constant(result, 0), 1 / points.cast("sitofp", "float")
    for _ in range(2):
        sums, squares = (Variable(constant(Type("float", LANES), 0)) for _ in range(2))
        for distance in distances(mean):
            sums.value += distance
            squares.value = multiply_add(distance, distance, squares.value)
        correction, square = (
            (total if result.lanes else sum_of_lanes(total)) * share for total in (sums.value, squares.value)
        )
        mean += correction
    return mean, square - correction * correction


class _Table(NamedTuple):
    """Rows of channels."""

    buffer: Word = 0
    row_step: Word = 0
    channel_step: Word = 0


class _Coefficients(NamedTuple):
    tables: tuple[_Table, _Table, _Table, _Table, _Table, _Table]
    scales: Word
    shifts: Word
    groups: Word
    group_channels: Word
    parts: Word
    points: Word
    part_points: Word
    eps: Word


def coefficients_call(node: NormCoefficients) -> Call:
    given = node.means, node.variances, node.weight, node.bias, node.offset, node.counts
    means, variances, weight, bias, offset, counts = (
        _Table(each, *(0, *each.spec.byte_strides)[-2:]) if each else _Table() for each in given
    )
    _, parts, channels = node.means.spec.shape
    job = _Coefficients(
        (means, variances, weight, bias, offset, counts), node.scales, node.shifts,
        node.groups, channels // node.groups, parts, node.points, node.part_points, float(node.eps),
    )  # fmt: skip
    dtypes, tables = tuple(each and each.spec.dtype for each in given), job.tables[:4]
    is_dense = all(
        not each or table.channel_step == each.spec.dtype.itemsize
        for each, table in zip(given, tables, strict=False)
    )
    if is_dense and node.extent == node.groups == channels and parts == 1 and not any(dtypes[4:]):
        return Call(_channel_coefficients(dtypes[:4]), job, grain=LANES)
    return Call(_coefficients(dtypes), job)


@routine
def _channel_coefficients(
    dtypes: tuple[DType | None, ...], /, own: Value, addresses: Value, start: Value, count: Value
) -> None:
    """Where each channel has one mean and one variance, as a batch norm's running ones. In float64."""
    job, lanes = read(_Coefficients, own), LANES // 2
    for done, some in vectors(count, lanes):
        channel = start + done
        mean, variance, weight, bias = (
            Access(dtype)
            .read(entry(addresses, table.buffer) + channel * dtype.itemsize, 0, lanes, some)
            .cast("fpext", "double")
            if dtype
            else constant(Type("double", lanes), absent)
            for table, dtype, absent in zip(job.tables, dtypes, (0, 0, 1, 0), strict=False)
        )
        deviation = intrinsic(f"sqrt.{mean.type.suffix}", mean.type, variance + as_double(job.eps))
        scale = (weight / deviation).cast("fptrunc", "float")
        shift = (bias - mean * scale.cast("fpext", "double")).cast("fptrunc", "float")
        for buffer, value in ((job.scales, scale), (job.shifts, shift)):
            store(entry(addresses, buffer) + channel * FLOAT_BYTES, value, some)


@routine
def _coefficients(
    dtypes: tuple[DType | None, ...], /, own: Value, addresses: Value, start: Value, count: Value
) -> None:
    """In float64, and without vectors."""
    job = read(_Coefficients, own)

    def reader(table: _Table, dtype: DType | None, absent: float) -> Callable[[Word, Value], Value]:
        if dtype is None:
            return lambda row, channel: constant(DOUBLE, absent)
        first, stored = entry(addresses, table.buffer), stored_type(dtype)
        return lambda row, channel: widened(
            load(first + row * table.row_step + channel * table.channel_step, stored), dtype
        ).cast("fpext", "double")

    mean, variance, weight, bias, offset, counted = map(reader, job.tables, dtypes, (0, 0, 1, 0, 0, 0))
    for unit in loop(start, start + count):
        sample, group = divmod(unit, job.groups)
        first, end = group * job.group_channels, (group + 1) * job.group_channels
        # Sums of distances from one of the means, which in 64 bits leave the variance its precision.
        pivot = mean(sample * job.parts, first) + offset(sample, first)
        total, squares = Variable(constant(DOUBLE, 0)), Variable(constant(DOUBLE, 0))
        for part in loop(0, job.parts):
            points = (
                counted(sample, part)
                if dtypes[-1]
                else least(job.points - part * job.part_points, job.part_points).cast("sitofp", "double")
            )
            for channel in loop(first, end):
                distance = mean(sample * job.parts + part, channel) + offset(sample, channel) - pivot
                total.value += points * distance
                squares.value += points * (variance(sample * job.parts + part, channel) + distance * distance)
        values = (job.points * job.group_channels).cast("sitofp", "double")
        distance = total.value / values
        spread = squares.value / values - distance * distance + as_double(job.eps)
        deviation = intrinsic("sqrt.f64", DOUBLE, spread)
        for channel in loop(first, end):
            scale = (weight(0, channel) / deviation).cast("fptrunc", "float")
            centre = pivot + distance - offset(sample, channel)
            shift = (bias(0, channel) - centre * scale.cast("fpext", "double")).cast("fptrunc", "float")
            at = (sample * job.groups * job.group_channels + channel) * FLOAT_BYTES
            store(entry(addresses, job.scales) + at, scale)
            store(entry(addresses, job.shifts) + at, shift)
