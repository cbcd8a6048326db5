"""Random `Case`s.

In all fuzzing modules, `kernel_rng` draws whatever selects another Triton kernel, `data_rng` draws
the rest, and `ops` is a `GuardedOps`. The order of the draws defines the call of a seed.
"""

import random
from typing import NamedTuple

import torch

from pagedkv.core.kv_formats import INTEGER_FORMATS, KV_FORMATS
from pagedkv.core.limits import MAX_TREE_QUERIES
from tests.support.cases import LAYOUTS, QUANTISED_LAYOUTS, Case

# The sizes that kernels are built for, and sizes that are padded to those.
HEAD_DIM_WEIGHTS = {
    **{(64, 64): 6, (128, 128): 10, (192, 128): 2, (256, 256): 3, (512, 512): 1, (576, 512): 1},
    **dict.fromkeys([(8, 8), (16, 16), (40, 40), (72, 72), (80, 80), (96, 64), (104, 104)], 0.7),
    **dict.fromkeys([(160, 160), (192, 192), (200, 136), (248, 8)], 0.7),
}
HEAD_COUNT_WEIGHTS = {
    **{(8, 2): 5, (8, 1): 3, (1, 1): 1, (4, 4): 2, (9, 3): 1, (12, 12): 1, (28, 4): 1, (32, 8): 3},
    **{(24, 2): 1, (16, 1): 1, (34, 2): 0.5, (71, 1): 0.5, (128, 128): 0.2},
}
BLOCK_SIZE_WEIGHTS = {16: 8, 32: 2, 64: 2, 1: 1, 2: 0.5, 5: 1, 8: 1, 24: 1, 128: 1, 272: 0.5}
FORMAT_WEIGHTS = {None: 10, "e4m3": 2, "e5m2": 1, "int8": 2.5, "int4": 2.5}


class FuzzRandom(random.Random):
    """A random generator with the distributions that the fuzzer needs."""

    def choose_weighted(self, weights):
        """Return a key of `weights`, with a probability proportional to its value."""
        return self.choices(list(weights), list(weights.values()))[0]

    def maybe_choose(self, probability, *values):
        """With `probability`, return one of `values` (True if empty). Otherwise return None."""
        return self.choice(values or [True]) if self.random() < probability else None

    def draw_log_uniform(self, low, high):
        """Return an integer from `low` to `high` whose logarithm is uniform."""
        return round(low * (max(high, low) / low) ** self.random())

    def draw_out_of_range(self, limit, dtype):
        """Return a value of `dtype` that is negative or at least `limit`.

        An int64 value may have low 32 bits that are in range.
        """
        values = [-1, -self.draw_log_uniform(2, 2**31), -(2**31)]
        values += [limit, limit + self.draw_log_uniform(1, 2**30), 2**31 - 1]
        if dtype == torch.int64:
            values += [2**32 + self.randrange(max(limit, 1)), -(2**32), 2**63 - 1, -(2**63)]
        return self.choice(values)


class Budget(NamedTuple):
    """Size limits that keep the float64 reference to milliseconds."""

    key_count: int
    query_count: int
    pair_count: int  # of a query and a key


def draw_storage(ops, kernel_rng, paged=True):
    """Draw a case with heads and a cache format but no sequences, for a `paged` call or not."""
    dims, heads = (
        kernel_rng.choose_weighted(HEAD_DIM_WEIGHTS),
        kernel_rng.choose_weighted(HEAD_COUNT_WEIGHTS),
    )
    kv_format = kernel_rng.choose_weighted(FORMAT_WEIGHTS)
    block_size = kernel_rng.choose_weighted(BLOCK_SIZE_WEIGHTS)
    dtype = kernel_rng.choose_weighted({torch.float16: 5, torch.bfloat16: 5, torch.float32: 1})
    layouts = [*LAYOUTS, "view"]
    if kernel_rng.maybe_choose(0.1):  # MLA
        dims = (576, 512)
        heads = (kernel_rng.choice([5, 16, 32, 48, 64, 128]), 1)
        layouts = ["view"]
        kv_format = kernel_rng.maybe_choose(0.1, "e4m3")
    if kv_format in INTEGER_FORMATS and not paged:
        kv_format = None
    if kv_format in INTEGER_FORMATS:
        step = KV_FORMATS[kv_format].head_dim_step
        layouts = list(QUANTISED_LAYOUTS)
        dims = [min(-(-size // step) * step, KV_FORMATS[kv_format].max_head_dim) for size in dims]
    is_unsupported = {
        "packed": not paged or block_size % 8 or (dims[0] % 16 if kv_format else dims[0] > 256),
        "interleaved": dims[0] != dims[1],
    }
    layouts = [layout for layout in layouts if not is_unsupported.get(layout)]
    # float32 tiles of large heads do not fit the shared memory of every GPU.
    if not ops.supports(dtype) or (dtype == torch.float32 and dims[0] > 128):
        dtype = torch.float16
    return Case(
        [],
        dtype=dtype,
        q_heads=heads[0],
        kv_heads=heads[1],
        head_dim=dims[0],
        v_head_dim=dims[1],
        block_size=block_size,
        kv_format=kv_format,
        scales=kernel_rng.choice(["number", "tensor", "heads"]),
        layout=kernel_rng.maybe_choose(0.6, *layouts) or layouts[0],
        index_dtype=kernel_rng.maybe_choose(0.2, torch.int64) or torch.int32,
    )


def draw_budget(ops, data_rng, case, shares_prefixes):
    """Draw the size limits for `case`.

    They are larger with `shares_prefixes`: a kernel shares a prefix only if that saves tens of
    megabytes.
    """
    element_count = (
        data_rng.draw_log_uniform(1 << 21, 1 << 24)
        if ops.is_large
        else data_rng.draw_log_uniform(1 << 14, 1 << 19)
    )
    key_count = (1 << 25 if shares_prefixes else element_count) // (case.kv_heads * case.head_dim)
    query_count = (1 << 22 if ops.is_large else 1 << 18) // (case.q_heads * case.head_dim)
    pair_count = (1 << 32 if ops.is_large else 1 << 26) // (case.q_heads * max(case.head_dim, 128))
    return Budget(min(max(key_count, 16), pair_count, 200_000), max(query_count, 2), pair_count)


def draw_contexts(data_rng, sequence_count, key_count, shares_prefixes):
    """Split `key_count` keys among `sequence_count` sequences: evenly, unevenly or very skewed.

    With `shares_prefixes`, the split is nearly even.
    """
    power = data_rng.choice([0, 0.1] if shares_prefixes else [0, 1, 12])
    proportions = [data_rng.random() ** power + 1e-9 for _ in range(sequence_count)]
    if not shares_prefixes and data_rng.maybe_choose(0.3):
        proportions[data_rng.randrange(sequence_count)] = 3 * sequence_count
    keys_per_unit = key_count / sum(proportions)
    return [int(proportion * keys_per_unit) for proportion in proportions]


def draw_queries(data_rng, kind, contexts, budget, shares_prefixes):
    """Draw a query count for each of `contexts`, for a batch of `kind` within `budget`.

    With `shares_prefixes`, a verification has at most 4 queries.
    """
    sequence_count = len(contexts)
    max_verify_queries = min(
        4 if shares_prefixes else 16,
        budget.query_count // sequence_count,
        2 * budget.pair_count // budget.key_count,
    )
    queries = [data_rng.randint(1, max_verify_queries) for _ in contexts]
    if kind == "mixed":
        queries = [data_rng.choice([0, 1, 1, 1, 1, query_count]) for query_count in queries]
    prefill_count = {
        "verify": 0,
        "prefill": sequence_count,
        "mixed": min(sequence_count, data_rng.randint(1, 3)),
    }[kind]
    for index in data_rng.sample(range(sequence_count), prefill_count):
        pair_count = budget.pair_count // prefill_count
        max_queries = min(
            budget.query_count // prefill_count,
            pair_count // (contexts[index] + 1),
            int(pair_count**0.5),
        )
        queries[index] = data_rng.randint(max_queries // 4, max(max_queries, 1))
    return queries


def draw_sizes(ops, data_rng, case, ragged, shares_prefixes=False):
    """Draw `(lengths, queries)` for `case`. `queries` is None unless `ragged`.

    With `shares_prefixes`, the batch has many long sequences with few queries.
    """
    budget = draw_budget(ops, data_rng, case, shares_prefixes)
    kind = (
        data_rng.choice(["verify", "mixed", "prefill"][: 2 if shares_prefixes else 3])
        if ragged
        else "decode"
    )
    if shares_prefixes:
        sequence_count = data_rng.draw_log_uniform(12, 200)
    elif kind == "prefill":
        sequence_count = data_rng.draw_log_uniform(1, 5)
    else:
        sequence_count = data_rng.choice(
            [1, 2, 3, 7, *(data_rng.draw_log_uniform(1, 1100) for _ in range(6)), 1100]
        )
    sequence_count = max(
        1, min(sequence_count, budget.query_count, 4 * budget.key_count // max(case.block_size, 8))
    )
    contexts = draw_contexts(data_rng, sequence_count, budget.key_count, shares_prefixes)
    if kind == "decode":
        return contexts, None
    if kind == "prefill":
        contexts = [data_rng.choice([0, context]) for context in contexts]
    queries = draw_queries(data_rng, kind, contexts, budget, shares_prefixes)
    if case.tree is not None:
        queries = [min(query_count, MAX_TREE_QUERIES) for query_count in queries]
    # Some sequences have more queries than keys.
    return [n + q * (data_rng.random() < 0.9) for n, q in zip(contexts, queries)], queries


def draw_forks(data_rng, case):
    """Draw a forest of shared prefixes for `case`.

    A child's shared blocks may hold its parent's new tokens, but not the child's.
    """
    queries = case.queries or [1] * len(case.lengths)
    order = data_rng.sample(range(len(case.lengths)), len(case.lengths))
    root_count = data_rng.draw_log_uniform(1, 4)
    forks = {}
    for order_index, child in enumerate(order[root_count:], root_count):
        parent = data_rng.choice(order[: data_rng.choice([root_count, order_index])])
        full_block_count = (
            min(case.lengths[parent], case.lengths[child] - queries[child]) // case.block_size
        )
        if full_block_count > 0 and data_rng.random() < 0.9:
            forks[child] = (
                parent,
                data_rng.maybe_choose(0.2, data_rng.randint(1, full_block_count))
                or full_block_count,
            )
    return forks


def draw_case(ops, kernel_rng, data_rng):
    """Draw a complete attention case."""
    table = kernel_rng.choose_weighted({"dense": 7, "flat": 2, "none": 1})
    paged = table != "none"
    case = draw_storage(ops, kernel_rng, paged).replace(
        table=table,
        tree=kernel_rng.maybe_choose(0.15, "draft", "random"),
        softcap=kernel_rng.maybe_choose(0.15, 5.0, 50.0),
        sinks=bool(kernel_rng.maybe_choose(0.2)),
        append=paged and bool(kernel_rng.maybe_choose(0.25)),
        batch_invariant=bool(kernel_rng.maybe_choose(0.15)),
        seed=data_rng.getrandbits(31),
    )
    ragged = kernel_rng.maybe_choose(0.6)
    alibi = kernel_rng.maybe_choose(0.15, "heads", "sequences")
    has_q_offsets, has_kv_starts = kernel_rng.maybe_choose(0.12), kernel_rng.maybe_choose(0.12)

    shares_prefixes = paged and ops.is_large and data_rng.maybe_choose(0.4)
    lengths, queries = draw_sizes(ops, data_rng, case, ragged, shares_prefixes)
    case = case.replace(
        lengths=lengths,
        queries=queries,
        # Peaked scores hide a missing key, and uniform scores hide an incorrect key.
        data=data_rng.choice(["peaked", "peaked", "position"]),
        period=61,
        rows=0 if queries is None else sum(queries) + data_rng.choice([0, 0, 3, 40]),
        width=data_rng.choice([0, 0, 0, 600]),
        scale=data_rng.maybe_choose(0.2, 0.02, 1.5 * case.head_dim**-0.5),
        plan=paged and bool(shares_prefixes or data_rng.maybe_choose(0.4)),
    )
    if has_q_offsets:
        case = case.replace(q_offsets=[data_rng.randint(-20, length + 20) for length in lengths])
    if has_kv_starts:
        case = case.replace(
            kv_starts=[data_rng.choice([0, data_rng.randint(-2, n + 2)]) for n in lengths]
        )
    if paged and (shares_prefixes or data_rng.maybe_choose(0.15)):
        case = case.replace(forks=draw_forks(data_rng, case))
    if case.tree is not None:
        return case
    causal = data_rng.random() < 0.75
    max_window = max(lengths) + 1
    sides = [0, 5, 100, max_window // 2, None]
    window = (data_rng.choice(sides), None if causal else data_rng.choice(sides))
    window = data_rng.maybe_choose(
        0.3, window, data_rng.randint(1, max_window) if causal else window
    )
    return case.replace(causal=causal, window=window, alibi=alibi)
