"""A weight gradient patch by patch: stage x and dy, and add their product to a part's totals."""

from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    constant,
    loop,
    store,
)
from graphconv.nodes.cpu.code.records import read
from graphconv.nodes.cpu.kernels.patch_work import Job, Phase, Work
from graphconv.nodes.cpu.routines.products import (
    Product,
    Terms,
    multiply,
)


@routine
def weight_gradient(terms: Terms, /, own: Value, addresses: Value, start: Value, count: Value) -> None:
    """The rows are (source, tap), and the terms are a patch's points, line by line."""
    job = read(Job, own)
    phase, pitch = read(Phase, job.phases), job.padded_columns * job.itemsize
    for unit in loop(start, start + count):
        part, block = divmod(unit, job.matrices.blocks * job.sources.blocks * job.columns.blocks)
        work = Work(job, addresses, block, terms is Terms.LANEWISE)
        rows = work.sources * phase.taps
        before = part * job.stack_bytes + work.source * phase.taps * pitch + work.column * job.itemsize
        for _, _, totals in work.each_matrix(work.source_tile):
            for row in loop(0, rows):
                for offset in loop(0, work.padded_columns * job.itemsize, 16):
                    store(totals + before + row * pitch + offset, constant(Type("i32", 4), 0))
        for patch in work.patches_of(part):
            firsts, lengths = work.patch(patch)
            lines = work.list_offsets(lengths[:3])
            work.move_target(firsts, lengths, phase)
            for windows, gradients, totals in work.each_matrix(work.staged(firsts, phase)):
                product = Product(
                    windows, phase.offsets, rows, work.table, lines, lengths[3], job.axes[3].point_step,
                    b=gradients, b_pitch=job.target_pitch, columns=work.padded_columns,
                    c=totals + before, c_pitch=pitch, adds=1,
                )  # fmt: skip
                multiply(job.multiplier, product)
