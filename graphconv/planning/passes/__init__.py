"""Rewrites of a graph before lowering. Each takes a program and returns one, in a walk or two over it."""

from collections.abc import Collection
from dataclasses import replace

from graphconv.ir.operations import Program
from graphconv.planning.passes.cached_frames import compute_kept_frames_apart
from graphconv.planning.passes.chains import fuse_chains, fuse_offsets_into_norms, repeat_cheap_work
from graphconv.planning.passes.concatenation import nest_concatenations, write_in_place
from graphconv.planning.passes.epilogues import fuse_epilogues
from graphconv.planning.passes.folding import fold_into_weights
from graphconv.planning.passes.memory_order import choose_memory_orders
from graphconv.planning.passes.norms import recognize_norms
from graphconv.planning.passes.padding import absorb_padding
from graphconv.planning.passes.reductions import fuse_reductions
from graphconv.planning.passes.repetitions import join_repetitions
from graphconv.planning.passes.tidying import (
    drop_dead_operations,
    drop_duplicates,
    separate_outputs,
    share_filters,
)
from graphconv.planning.passes.upsampling import note_upsampling, upsample_last
from graphconv.planning.passes.views import (
    postpone_views,
    read_through_casts,
    read_through_expansions,
    simplify_views,
)

__all__ = ["drop_dead_operations", "drop_duplicates", "prepare"]

_PAST_VIEWS = (postpone_views, simplify_views, drop_dead_operations)

UNFUSED = (drop_dead_operations, separate_outputs)
FUSED = (
    drop_dead_operations,
    read_through_casts,
    simplify_views,
    read_through_expansions,
    drop_dead_operations,
    drop_duplicates,
    nest_concatenations,
    absorb_padding,
    drop_dead_operations,
    join_repetitions,
    drop_dead_operations,
    upsample_last,
    fold_into_weights,
    drop_dead_operations,
    fuse_offsets_into_norms,
    fuse_chains,
    repeat_cheap_work,
    fuse_reductions,
    # Work that no reduction took may now move to its producer, and join that.
    *_PAST_VIEWS,
    fuse_chains,
    fuse_reductions,
    recognize_norms,
    *_PAST_VIEWS,
    fuse_offsets_into_norms,
    fuse_chains,
    fuse_epilogues,
    drop_dead_operations,
    separate_outputs,
    choose_memory_orders,
    note_upsampling,
    compute_kept_frames_apart,
    write_in_place,
    share_filters,
)


def prepare(program: Program, *, fuse: bool, skipping: Collection[object] = ()) -> Program:
    for rewrite in FUSED if fuse else UNFUSED:
        if rewrite not in skipping:
            program = rewrite(program)
    return replace(program, fuses_nodes=fuse)
