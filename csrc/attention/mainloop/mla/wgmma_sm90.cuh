// The MLA mainloop on wgmma, for sm90a. A tile is 64 rows by 48 keys, and a CTA has three
// warpgroups.
//
// The QK warpgroup holds the queries in registers, which leaves shared memory to the keys. It
// computes a tile's scores and softmax, and overwrites the keys' RoPE channels with the
// probabilities. Two PV warpgroups each accumulate half of the output channels, and then refill the
// stage.
#pragma once

#include "arch/wgmma_sm90.cuh"
#include "attention/load/kv_tma_sm90.cuh"
#include "attention/mainloop/mla/cta_state.cuh"

namespace pagedkv {

template <class Config>
class MlaWgmmaMainloop {
  using Element = typename Config::Element;
  using CtaState = MlaCtaState<Config>;
  static constexpr int kRows = Config::kRows;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kStages = Config::kStages;
  static constexpr int kChannels = CtaState::kChannels;
  static constexpr int kPvWarps = Config::kSchedulerWarp;
  // These use up the register file. The queries' RoPE channels do not fit, nor would scores of 64
  // keys.
  static constexpr int kQkRegisters = 184;
  static constexpr int kPvRegisters = 160;
  static constexpr int kPvReleaseStep = 28;  // of the 32 wgmmas whose queries come from registers
  // A tile consists of groups of 8 keys with all their swizzle atoms, so one TMA load fills a
  // group.
  using RowGroup = TileStorage<8, kMlaKeyDim>;

 public:
  struct Arguments {
    CUtensorMap map;
    int use_tma;

    Arguments(const AttentionParams& p) {
      const CacheView& k = p.k;
      use_tma = k.head_count == 1 && (!p.paged || k.block_size.value % 8 == 0) &&
                encode_tensor_map(map, k.data,
                                  {kAtomChannels, cuuint64_t(k.block_size.value),
                                   kMlaKeyDim / kAtomChannels, cuuint64_t(k.block_count)},
                                  {k.token_stride, kAtomRowBytes, k.block_stride},
                                  {kAtomChannels, 8, kMlaKeyDim / kAtomChannels, 1});
    }
  };
  struct Shared {
    RowGroup stages[kStages][kKeys / 8];
    TileStorage<kRows, kMlaRopeDim> query_rope;
    // One entry for each pair of rows that a lane holds.
    float2 rescale_factor[kStages][kRows / 2], row_max[kRows / 2], row_sum[kRows / 2];
    Mbarrier loaded[kStages], probs_ready[kStages];
    CtaState cta;

    // The queries are loaded over the end of the last two stages.
    PAGEDKV_DEVICE Tile<kRows> queries() const {
      return {query_rope.tile().base - 2 * kRows * kMlaValueDim};
    }
  };

  static PAGEDKV_DEVICE void prepare(const Arguments& arguments, Shared& shared) {
    if (threadIdx.x >= kStages) return;
    shared.loaded[threadIdx.x].init(kKeys / 8);
    shared.probs_ready[threadIdx.x].init(kWarpgroupThreads);
    fence_async_proxy_shared();
    if (arguments.use_tma) prefetch_tensor_map(arguments.map);
  }

  static PAGEDKV_DEVICE void run(const AttentionParams& p, const MlaPartitions& partitions,
                                 const Arguments& arguments, Shared& shared) {
    const int warp = warp_index();
    Phases phases;
    // The stages have held the cached sequences, which were generic writes.
    fence_async_proxy_shared();
    if (warp >= kPvWarps) {
      warpgroup_reg_alloc<kQkRegisters>();
      shared.cta.for_each_work_tile([&](int work_index) {
        run_qk_warpgroup(p, partitions, arguments.use_tma, shared, work_index, warp % 4, phases);
      });
    } else {
      warpgroup_reg_dealloc<kPvRegisters>();
      shared.cta.for_each_work_tile([&](int work_index) {
        run_pv_warpgroup(p, partitions, arguments, shared, work_index, warp, phases);
      });
    }
  }

 private:
  // Every work tile begins at stage 0, so each stage tracks its own mbarrier parity.
  struct Phases {
    uint32_t parities = 0;

    PAGEDKV_DEVICE void wait(Mbarrier (&barriers)[kStages], int stage) {
      barriers[stage].wait(parities >> stage & 1);
      parities ^= 1 << stage;
    }
  };

  static PAGEDKV_DEVICE NamedBarrier queries_loaded_barrier() {
    return make_barrier(MlaWgmmaBarrier::QueriesLoaded, 32 * Config::kWarps);
  }
  static PAGEDKV_DEVICE NamedBarrier qk_barrier() {
    return make_barrier(MlaWgmmaBarrier::Qk, kWarpgroupThreads);
  }
  static PAGEDKV_DEVICE NamedBarrier pv_barrier() {
    return make_barrier(MlaWgmmaBarrier::Pv, 32 * kPvWarps);
  }
  static PAGEDKV_DEVICE NamedBarrier row_sum_barrier() {
    return make_barrier(MlaWgmmaBarrier::RowSum, 32 * Config::kWarps);
  }

  static PAGEDKV_DEVICE int row_pair() { return threadIdx.x % kWarpgroupThreads / 4; }

  static PAGEDKV_DEVICE uint64_t make_descriptor(Tile<8> first_row_group, int key, int channel) {
    const int offset =
        key / 8 * sizeof(RowGroup) + channel / kAtomChannels * first_row_group.kAtomBytes;
    return make_smem_descriptor(first_row_group, offset + channel % kAtomChannels * 2,
                                sizeof(RowGroup));
  }

  // Calls `release_pv` when only a few wgmmas remain to be issued.
  template <class ReleasePv>
  static PAGEDKV_DEVICE void issue_qk_gemm(float (&s)[kKeys / 8][4],
                                           const uint4 (&q)[kMlaValueDim / 16], Tile<kRows> q_rope,
                                           Tile<8> keys, ReleasePv release_pv) {
    wgmma_fence();
    wgmma<Element, false>(s, make_smem_descriptor(q_rope, 0),
                          make_descriptor(keys, 0, kMlaValueDim));
#pragma unroll
    for (int c = 16; c < kMlaRopeDim; c += 16)
      wgmma<Element, true>(s, make_smem_descriptor(q_rope, 2 * c),
                           make_descriptor(keys, 0, kMlaValueDim + c));
#pragma unroll
    for (int i = 0; i < kMlaValueDim / 16; ++i) {
      if (i == kPvReleaseStep) release_pv();
      wgmma<Element>(s, q[i], make_descriptor(keys, 0, 16 * i));
    }
    wgmma_commit();
  }

  static PAGEDKV_DEVICE void run_qk_warpgroup(const AttentionParams& p,
                                              const MlaPartitions& partitions, bool use_tma,
                                              Shared& shared, int work_index, int m_tile,
                                              Phases& phases) {
    const WarpTask& task = shared.cta.task(work_index);
    const WorkTile& work = task.work;
    copy_queries<16, kMlaKeyDim>(p, work, shared.queries(), 16 * m_tile);
    shared.cta.find_work_tile(p, partitions, work_index + 1);
    cp_async_wait_all();
    __syncwarp();
    uint4 q[kMlaValueDim / 16];
#pragma unroll
    for (int i = 0; i < kMlaValueDim / 16; ++i) {
      q[i] = load_matrices<false>(shared.queries()
                                      .from_row(16 * m_tile)
                                      .at(lane_index() % 16, lane_index() / 16, 0, 2 * i));
    }
    fence_async_proxy_shared();
    qk_barrier().sync();
    queries_loaded_barrier().arrive();

    OnlineSoftmax softmax[1];
    const int count = warp_uniform(work.kv_tiles.size());
    const int first_tile = warp_uniform(work.kv_tiles.begin);
    const Range unmodified_keys{warp_uniform(task.scores.unmodified_keys().begin),
                                warp_uniform(task.scores.unmodified_keys().end)};
#pragma unroll 1
    for (uint32_t pipeline_index = 0; pipeline_index < count; ++pipeline_index) {
      const int stage = pipeline_index % kStages;
      const Tile<8> keys = warp_uniform(shared.stages[stage][0].tile());
      const Tile<kRows> q_rope = warp_uniform(shared.query_rope.tile());
      const int first_key = (first_tile + pipeline_index) * kKeys;
      const bool unmodified = unmodified_keys.contains({first_key, first_key + kKeys});
      float s[1][kKeys / 8][4];
      float factor = task.scores.scale();
      phases.wait(shared.loaded, stage);
      if (!unmodified || !use_tma) fence_async_proxy_shared();
      // The previous tile's PV GEMM starts as this QK GEMM ends, and so overlaps this tile's
      // softmax.
      issue_qk_gemm(s[0], q, q_rope, keys, [&] {
        shared.probs_ready[(pipeline_index - 1) % kStages].arrive(pipeline_index > 0);
      });
      wgmma_wait<0>(s[0]);

      if (!unmodified) factor = task.scores.apply(p, work, s, 16 * m_tile, first_key);
      OnlineSoftmax::apply_exp2(softmax, s,
                                OnlineSoftmax::update_row_max_lazily<Element>(softmax, s, factor));
      qk_barrier().sync();
      const uint32_t lane = threadIdx.x % 32;
      const uint32_t probs = from_channel(shared.stages[stage][lane / 16].tile(), kMlaValueDim)
                                 .at(lane % 8, 2 * m_tile + lane / 8 % 2);
#pragma unroll
      for (int j = 0; j < kKeys / 8; j += 2)
        store_transposed(probs + j * sizeof(RowGroup),
                         make_a_operand<Element>(s[0][j], s[0][j + 1]));
      if (lane % 4 == 0)
        shared.rescale_factor[stage][row_pair()] = {softmax[0].rescale_factor[0],
                                                    softmax[0].rescale_factor[1]};
    }
    shared.probs_ready[(count - 1u) % kStages].arrive(true);
    const float2 row_sum{softmax[0].get_row_sum(0, false), softmax[0].get_row_sum(1, false)};
    if (lane_index() % 4 == 0) {
      shared.row_max[row_pair()] = {softmax[0].row_max[0], softmax[0].row_max[1]};
      shared.row_sum[row_pair()] = row_sum;
    }
    row_sum_barrier().arrive();
  }

  // Uses TMA only if all eight slots are needed and valid, because the others may hold NaN.
  static PAGEDKV_DEVICE void load(MlaKeyLoader<Config>& kv_loader, const Arguments& arguments,
                                  Tile<8> row_group, Mbarrier& loaded) {
    const Slot slot = kv_loader.pending.get_checked(kv_loader.p);
    if (warp_any(!arguments.use_tma || !slot.needed || slot.invalid)) {
      kv_loader.copy(slot, row_group);
      loaded.track_cp_async();
      // The QK warpgroup fences only where it expects cp.async, and it cannot predict an invalid
      // block.
      if (warp_any(slot.invalid)) {
        cp_async_wait_all();
        fence_async_proxy_shared();
      }
      __syncwarp();
      loaded.arrive();
    } else {
      const int4 coordinates{0, warp_uniform(slot.token), 0, warp_uniform(slot.block)};
      // Evict-first keys could leave L2 before another CTA of the partition has read them.
      const bool evict_first = warp_any(kv_loader.task.work.seq.row_count(kv_loader.p) <= kRows);
      if (is_elected_lane()) {
        loaded.arrive_expect_tx(sizeof(RowGroup));
        tma_load(row_group.base, arguments.map, coordinates, loaded, make_l2_policy(evict_first));
      }
      __syncwarp();
    }
    kv_loader.advance();
  }

  static PAGEDKV_DEVICE void run_pv_warpgroup(const AttentionParams& p,
                                              const MlaPartitions& partitions,
                                              const Arguments& arguments, Shared& shared,
                                              int work_index, int warp, Phases& phases) {
    const WarpTask& task = shared.cta.task(work_index);
    MlaKeyLoader<Config> kv_loader(p, task, 8 * warp);
    const auto fill = [&](int stage) {
      if (kv_loader.has_more())
        load(kv_loader, arguments, shared.stages[stage][warp].tile(), shared.loaded[stage]);
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage == kStages - 2) queries_loaded_barrier().sync();
      fill(stage);
    }

    float out[1][kChannels / 8][4] = {};
    OnlineSoftmax softmax[1];
    const int count = warp_uniform(task.work.kv_tiles.size());
#pragma unroll 1
    for (uint32_t pipeline_index = 0; pipeline_index < count; ++pipeline_index) {
      const int stage = pipeline_index % kStages;
      const Tile<8> keys = warp_uniform(shared.stages[stage][0].tile());
      const Tile<8> values = warp_uniform(from_channel(keys, warp / 4 * kChannels));
      phases.wait(shared.probs_ready, stage);
      fence_async_proxy_shared();
      const float2 rescale_factor = shared.rescale_factor[stage][row_pair()];
      softmax[0].rescale_factor[0] = rescale_factor.x;
      softmax[0].rescale_factor[1] = rescale_factor.y;
      OnlineSoftmax::rescale_output(softmax, out);
      fence_registers(out[0]);
      wgmma_fence();
#pragma unroll
      for (int key = 0; key < kKeys; key += 16)
        wgmma<Element>(out[0], make_descriptor(keys, key, kMlaValueDim),
                       make_descriptor(values, key, 0));
      wgmma_commit();
      wgmma_wait<0>(out[0]);
      pv_barrier().sync();
      fill(stage);
    }
    row_sum_barrier().sync();
    // The epilogue adds `lane_sum` over a row's four lanes, so each passes a quarter of the row
    // sum.
    const float2 row_max = shared.row_max[row_pair()];
    const float2 row_sum = shared.row_sum[row_pair()];
    shared.cta.run_epilogue(p, partitions, work_index, warp / 4, warp % 4, out[0],
                            {{row_max.x, row_max.y}, {row_sum.x / 4, row_sum.y / 4}},
                            {shared_address(shared.stages)});
    fence_async_proxy_shared();
  }
};

}  // namespace pagedkv
