"""Every tuning constant of the Triton kernels. Nothing is tuned at run time."""

from __future__ import annotations

from typing import Iterator, NamedTuple


class TileConfig(NamedTuple):
    """The tile shape, launch resources and split-KV limits of one attention kernel."""

    rows: int  # (token, query head of the GQA group) pairs
    keys: int  # per mainloop iteration
    warp_count: int
    stage_count: int  # Triton's `num_stages`
    max_registers: int  # per thread, which determines occupancy; ignored by Triton 2
    programs_per_sm: int  # the maximum occupancy that split-KV aims for
    min_split_keys: int
    max_splits: int  # per output tile, since one program combines them all; a power of two
    ramp: int = 0  # an SM gets n programs once it has `ramp * n * n` keys to read
    combine_registers: int = 64  # per thread, for in-flight loads of partial results
    max_decode_tiles: int = 2  # a sequence with more decode tiles goes to the prefill launch


# By GPU family, path and maximum head dimension. "ampere" is any GPU with less shared memory than
# an H100, or any Triton before 3.0.
TILE_CONFIGS = {
    ("hopper", "decode", 64): TileConfig(16, 128, 4, 3, 255, 4, 128, 64, 240),
    ("hopper", "decode", 128): TileConfig(16, 64, 4, 3, 255, 4, 64, 64, 240, 128, 1),
    ("hopper", "decode", 256): TileConfig(16, 32, 4, 3, 255, 4, 64, 64, 240),
    ("hopper", "decode", 576): TileConfig(16, 64, 8, 3, 255, 1, 128, 32),
    ("hopper", "decode-fp8", 128): TileConfig(16, 64, 4, 3, 255, 4, 128, 64, 240),
    ("hopper", "decode-fp8", 576): TileConfig(16, 32, 4, 3, 255, 2, 64, 32),
    ("hopper", "prefill", 64): TileConfig(128, 64, 8, 3, 128, 2, 512, 16),
    ("hopper", "prefill", 128): TileConfig(128, 64, 8, 3, 255, 1, 512, 16),
    ("hopper", "prefill", 256): TileConfig(128, 32, 8, 3, 255, 1, 512, 16),
    ("hopper", "prefill", 576): TileConfig(32, 32, 8, 2, 255, 1, 512, 16),
    ("ampere", "decode", 64): TileConfig(16, 64, 2, 2, 255, 4, 128, 64),
    ("ampere", "decode", 128): TileConfig(16, 32, 2, 2, 255, 4, 128, 64),
    ("ampere", "decode", 256): TileConfig(16, 32, 4, 2, 255, 2, 128, 64),
    ("ampere", "decode", 576): TileConfig(16, 16, 4, 2, 255, 1, 128, 32),
    ("ampere", "prefill", 64): TileConfig(128, 64, 4, 3, 255, 2, 512, 16),
    ("ampere", "prefill", 128): TileConfig(128, 64, 8, 3, 255, 1, 512, 16),
    ("ampere", "prefill", 256): TileConfig(64, 32, 4, 2, 255, 1, 512, 16),
    ("ampere", "prefill", 576): TileConfig(16, 16, 4, 2, 255, 1, 512, 16),
}
FLOAT32_TILE_CONFIGS = {
    "decode": TileConfig(16, 16, 4, 1, 255, 2, 128, 32),
    "prefill": TileConfig(32, 16, 4, 1, 255, 2, 256, 16),
}

MAX_DECODE_TILE_ROWS = 32  # a decode tile grows to this to hold a large GQA group
MAX_SCAN_SEQS = 512  # sequences that every program scans; larger batches use `schedule_kernel`
# With at least this many splits, a batch-invariant tile has workspace for all its partial results.
MIN_GUARANTEED_SPLITS = 4
MIN_INVARIANT_KEYS = 256  # per partial result, since a large batch pays the start-up cost of each
# A program with at most this many mainloop iterations triggers the dependent launch at once.
PDL_TRIGGER_ITERATIONS = 2
SLOT_ELEMENTS = 1024  # key elements per program of a write or gather
MOVE_BYTES = 8192  # per program of a block copy


def get_max_work_tiles(tile: TileConfig, tile_count: int, key_count: int, tile_budget: int) -> int:
    """Return an upper bound on the work tiles that the device scheduler creates.

    The batch has `tile_count` output tiles of shape `tile`, each with at most `key_count` keys.
    `tile_budget` is the maximum number of work tiles of split sequences.
    """
    max_programs = tile.programs_per_sm
    cost = 1.01 * tile_count * key_count * max_programs  # the device sums it in float32
    thresholds = (tile_budget * tile.ramp * n * n for n in range(2, max_programs + 1))
    program_count = 1 + sum(cost >= threshold for threshold in thresholds)
    split_count = min(tile.max_splits, key_count // tile.min_split_keys + 1)
    return min(tile_count * split_count, tile_count + tile_budget * program_count // max_programs)


def iterate_tile_configs(
    family: str, path: str, head_dim: int, group_size: int, bits: int
) -> Iterator[TileConfig]:
    """Yield the preferred configuration, then smaller ones in case it overflows shared memory.

    `family` is "hopper" or "ampere", and `path` is "decode" or "prefill". `head_dim` is the larger
    of the key and value dimensions, and `group_size` the query heads per KV head. `bits` is 32 for
    float32 queries, and otherwise the width of a cache element.
    """
    if bits == 32:
        tile = FLOAT32_TILE_CONFIGS[path]
    else:
        paths = (f"{path}-fp8", path) if bits <= 8 else (path,)
        keys = [key for name in paths for key in TILE_CONFIGS if key[:2] == (family, name)]
        tile = TILE_CONFIGS[next(key for key in keys if head_dim <= key[2])]
    if path == "decode" and group_size > tile.rows:
        warp_count = 4 if head_dim <= 256 else 8
        tile = tile._replace(rows=MAX_DECODE_TILE_ROWS, warp_count=warp_count, max_registers=255)
        tile = tile._replace(programs_per_sm=min(tile.programs_per_sm, 8 // warp_count))
    while True:
        yield tile
        if tile.stage_count > 2:
            tile = tile._replace(stage_count=tile.stage_count - 1)
        elif tile.keys > 16:
            tile = tile._replace(keys=tile.keys // 2)
        elif tile.rows > 16:
            tile = tile._replace(rows=tile.rows // 2)
        elif tile.stage_count > 1:
            tile = tile._replace(stage_count=1)
        else:
            return
