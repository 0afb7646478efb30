"""The cost model's fitted constants, as typed records. The files in device_data/ explain each one."""

from typing import NamedTuple


class StreamingCosts(NamedTuple):
    launch_seconds: float
    efficiency: float
    value_transposing_flops: float
    value_gathering_flops: float
    value_summing_flops: float
    scattered_store_seconds: float


class GpuWinogradCosts(NamedTuple):
    transposing_load_flops: float
    transposing_tile_loads: float
    transposing_store_flops: float
    thread_flops: float
    position_flops: float
    position_seconds: float
    transposing_seconds: float
    filter_slowness: float
    chunk_seconds: float
    prologue_passes: float
    row_prologue_passes: float
    row_gathering_passes: float
    joining_passes: float


class CublasCosts(NamedTuple):
    large_tile_speed: float
    medium_tile_speed: float
    small_tile_speed: float
    fp32_speed: float
    tile_terms: float
    narrow_tile_seconds: float


class ImplicitGemmCosts(NamedTuple):
    product: float
    copy: float
    scattered_copy_channels: float
    stages_around_the_loop: float
    stage_seconds: float
    weights_stage_factor: float
    start_seconds: float


class DirectCosts(NamedTuple):
    load_seconds: float
    product_instructions: float
    input_instructions: float
    index_instructions: float
    depthwise_instructions: float
    channels_first_factor: float
    integer_factor: float
    result_instructions: float
    weight_instructions: float


class SlidingCosts(NamedTuple):
    product_instructions: float
    load_instructions: float
    store_instructions: float
    start_instructions: float
    staging_instructions: float
    staged_store_instructions: float
    stalled_blocks: float
    line_seconds: float
    sector_seconds: float
    traffic: float
    halo_traffic: float


class WordsCosts(NamedTuple):
    product: float
    access_seconds: float
    gather_accesses: float
    load_accesses: float
    store_accesses: float
    filter_accesses: float
    stalled_blocks: float
    traffic: float
    run_bytes: float
    shared_sector_bytes: float
    start_seconds: float


class HopperCosts(NamedTuple):
    store_cycles_per_byte: float
    narrowest_store_bytes: float
    planar_store_factor: float
    split_store_factor: float
    interleaved_store_factor: float
    moments_bytes: float
    operand_bytes: float
    row_join_cycles: float
    row_pair_cycles: float
    crowded_store_share: float
    row_columns: float
    shortest_stage_cycles: float
    shortest_halo_cycles: float
    copy_cycles_per_byte: float
    shortest_line_bytes: float
    issue_cycles: float
    crowding: float
    ragged_bytes: float
    misaligned_bytes: float
    promotion_cycles_per_sum: float
    row_line_factor: float
    gathered_line_factor: float
    deep_line_factor: float
    multicast_line_factor: float
    weights_axis_factor: float
    planar_line_factor: float
    planar_copy_lines: float
    handover_cycles: float
    handover_cycles_per_sum: float
    fused_load_cycles: float
    fused_conflict_cycles: float
    fused_copy_factor: float
    prologue_cycles: float
    fused_prologue_cycles: float


class HopperKernelCosts(NamedTuple):
    product: float
    stage_cycles: float
    tile_cycles: float
    start_cycles: float
    cluster_start_cycles: float
    idleness: float


class ResidentCosts(NamedTuple):
    column_cycles: float
    row_columns: float
    line_cycles: float
    store_cycles_per_byte: float
    plane_cycles: float
    stage_cycles: float
    turning_cycles: float
    turning_stage_cycles: float
    turning_start_cycles: float
    turned_row_lines: float
    reread_share: float
    filter_byte_cycles: float
    filter_line_cycles: float
    latency_cycles: float
    misaligned_line_cycles: float
    start_cycles: float


class GpuCosts(NamedTuple):
    streaming: StreamingCosts
    winograd: GpuWinogradCosts
    cublas: CublasCosts
    implicit_gemm: ImplicitGemmCosts
    direct: DirectCosts
    sliding: SlidingCosts
    stem: WordsCosts
    grouped: WordsCosts
    hopper: HopperCosts
    hopper_gemm: HopperKernelCosts
    hopper_weights: HopperKernelCosts
    hopper_fused: HopperKernelCosts
    hopper_rows: HopperKernelCosts
    hopper_patch_gradient: HopperKernelCosts
    hopper_resident: ResidentCosts


class ThreadCosts(NamedTuple):
    wake_seconds: float
    call_seconds: float


class ValueCosts(NamedTuple):
    vector_seconds: float
    transposing_seconds: float
    gather_seconds: float
    line_seconds: float
    transform_seconds: float
    transform_flop_seconds: float
    function_seconds: float


class ProductCosts(NamedTuple):
    row_columns: float
    idle_rows: float
    tap_terms: float
    start_terms: float
    lanewise_factor: float
    call_seconds: float


class CacheCosts(NamedTuple):
    private_bytes: float
    shared_bytes: float
    shared_bytes_per_second: float
    unhidden_share: float


class CpuCosts(NamedTuple):
    threads: ThreadCosts
    values: ValueCosts
    products: ProductCosts
    caches: CacheCosts
