// The loop-invariant state of a warp.
#pragma once

#include "attention/common/block_table.cuh"
#include "attention/common/score_modifiers.cuh"

namespace pagedkv {

// A warp's work tile and the values that each iteration derives from it. It is stored in shared
// memory, because the mainloop has no free registers.
struct WarpTask {
  WorkTile work;
  const char *keys, *values;
  BlockTableRow table_row;
  ScoreModifier scores;
  Range visible_keys;  // to any of the warp's rows

  // The whole warp calls this, with the same arguments in every lane.
  template <class Config>
  PAGEDKV_DEVICE void set(const AttentionParams& p, const WorkTile& work_tile, int first_row,
                          int row_count) {
    const Range queries{work_tile.get_query_index(p, first_row),
                        work_tile.get_query_index(p, first_row + row_count - 1)};
    const WarpTask task{
        work_tile,
        p.k.head(work_tile.kv_head),
        p.v.head(work_tile.kv_head) +
            (work_tile.first_channel ? p.v.channel_offset<Config::kStorage>(work_tile.first_channel)
                                     : 0),
        BlockTableRow(p, work_tile.seq),
        ScoreModifier(p, work_tile, first_row, row_count, load_key_scale<Config>(p, work_tile)),
        first_row < work_tile.row_count
            ? work_tile.seq.get_visible_keys(p, queries.begin, queries.end)
            : Range{0, 0}};
    __syncwarp();
    if (lane_index() == 0) *this = task;
    __syncwarp();
  }
};

}  // namespace pagedkv
