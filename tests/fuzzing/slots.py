"""Random writes and gathers."""

import functools
import math

import torch

from tests.fuzzing.generators import draw_sizes, draw_storage
from tests.fuzzing.guards import catch_metadata_error
from tests.support.batch import Batch, make_strided


def locate_new_tokens(batch):
    """Return the slot and the key index of each row of the appending `batch`, -1 for padding."""
    case, table = batch.case, batch.arguments["block_table"].tolist()
    slots, key_indices = [-1] * len(batch.q), [-1] * len(batch.q)
    for index, length in enumerate(case.lengths):
        rows = range(*batch.first_rows[index : index + 2])
        for row, position in zip(reversed(rows), reversed(range(length))):
            block, offset = divmod(position, case.block_size)
            slots[row] = table[index][block] * case.block_size + offset
            key_indices[row] = batch.first_keys[index] + position
    return slots, key_indices


def check_slots(ops, kernel_rng, data_rng, corrupt=False):
    """Check a random `write_kv` and `gather_kv`, with slots beyond the cache if `corrupt`.

    An appending `Batch` provides the rows, and the caches before and after the write.
    """
    case = draw_storage(ops, kernel_rng).replace(append=True, seed=data_rng.getrandbits(31))
    case = case.replace(q_heads=case.kv_heads)
    lengths, queries = draw_sizes(ops, data_rng, case, ragged=True)
    case = case.replace(
        lengths=lengths, queries=queries, rows=sum(queries) + data_rng.randint(corrupt, 5)
    )

    def vary_magnitudes(q, k, v):
        for rows in (k, v)[: 1 if case.layout == "view" else 2]:
            rows *= 2 ** (8 * torch.rand_like(rows[..., :1]) - 6)

    batch = Batch(ops, case, vary_magnitudes)
    arguments = batch.arguments
    slots, key_indices = locate_new_tokens(batch)
    capacity = len(arguments["k_cache"]) * case.block_size
    for row in (row for row, key in enumerate(key_indices) if key < 0):
        value = data_rng.draw_out_of_range(capacity, case.index_dtype)
        is_out_of_range = corrupt and (row == len(key_indices) - 1 or value > 0)
        slots[row] = max(value, capacity) if is_out_of_range else min(value, -1)
    order = data_rng.sample(range(len(slots)), len(slots))
    slots, key_indices = (
        ops.tensor(slots, case.index_dtype)[order],
        ops.tensor(key_indices, torch.int64)[order],
    )
    rows = [arguments[name][order] if name in arguments else None for name in ("k_new", "v_new")]
    caches = arguments["k_cache"], arguments["v_cache"]
    options = {name: arguments.get(name) for name in ("kv_format", "k_scale", "v_scale")}
    copy_slots = make_strided if kernel_rng.maybe_choose(0.2) else torch.clone

    def write_and_gather(slots):
        _, reported = catch_metadata_error(
            lambda: ops.write_kv(*rows, *caches, copy_slots(slots), **options)
        )
        gather = functools.partial(ops.gather_kv, dtype=case.dtype, **options)
        gathered, gather_reported = catch_metadata_error(lambda: gather(*caches, copy_slots(slots)))
        is_out_of_range = slots >= capacity
        assert reported == gather_reported == bool(is_out_of_range.any()), (
            f"{case}\n{reported=}, {slots=}"
        )
        if gathered is not None:
            batch.assert_caches_appended(batch.arguments)
            for actual, tokens in zip(gathered, (batch.k, batch.v)):
                expected = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])[key_indices]
                expected[is_out_of_range] = math.nan
                zero_tolerance = {"rtol": 0, "atol": 0, "equal_nan": True}
                torch.testing.assert_close(actual, expected.to(case.dtype), **zero_tolerance)

    write_and_gather(slots)
    if corrupt:
        write_and_gather(slots.masked_fill(slots >= capacity, -1))


check_corrupt_slots = functools.partial(check_slots, corrupt=True)
