"""Functions that corrupt the metadata of an attention batch.

Each takes a `Batch`, a random generator and the index of a sequence that has queries. It returns
`(changed arguments, sequences that may become NaN, whether an error must be reported)`, or None if
it does not apply to the batch.
"""

import torch

from pagedkv.core.limits import MAX_TREE_QUERIES
from tests.fuzzing.guards import catch_metadata_error
from tests.support.batch import replace_entry

METADATA_NAMES = (
    *("block_table", "seq_lens", "cu_seqlens_q", "cu_seqlens_k", "table_offsets"),
    *("q_offsets", "kv_starts", "tree_mask"),
)


def corrupt_length(batch, data_rng, sequence_index):
    """Make the sequence's length negative or larger than its table row."""
    arguments = batch.arguments
    if "seq_lens" not in arguments:
        return None
    offsets = arguments.get("table_offsets")
    width = (
        arguments["block_table"].shape[1]
        if offsets is None
        else int(offsets.diff()[sequence_index])
    )
    length = data_rng.draw_out_of_range(width * batch.case.block_size + 1, batch.case.index_dtype)
    return replace_entry(batch, "seq_lens", sequence_index, length), [sequence_index], True


def corrupt_block_table(batch, data_rng, sequence_index):
    """Point some of the sequence's table entries outside the cache."""
    arguments = batch.arguments
    if "block_table" not in arguments:
        return None
    table = arguments["block_table"].clone()
    block_count = len(arguments["k_cache"])
    offsets = arguments.get("table_offsets")
    row = (
        table[sequence_index]
        if offsets is None
        else table[offsets[sequence_index] : offsets[sequence_index + 1]]
    )
    used_entries = torch.nonzero((row > 0) & (row < block_count)).flatten().tolist()
    if not used_entries:
        return None
    for entry in data_rng.sample(used_entries, data_rng.draw_log_uniform(1, len(used_entries))):
        row[entry] = data_rng.draw_out_of_range(block_count, table.dtype)
    return {"block_table": table}, [sequence_index], True


def corrupt_key_offsets(batch, data_rng, sequence_index):
    """Put one of the sequence's `table_offsets` or `cu_seqlens_k` out of range."""
    names = {"flat": ("table_offsets", "block_table"), "none": ("cu_seqlens_k", "k")}
    if batch.case.table not in names:
        return None
    name, indexed = names[batch.case.table]
    entry = sequence_index + data_rng.randint(0, 1)
    value = data_rng.draw_out_of_range(len(batch.arguments[indexed]) + 1, batch.case.index_dtype)
    return replace_entry(batch, name, entry, value), [entry - 1, entry], True


def corrupt_query_offsets(batch, data_rng, sequence_index):
    """Make `cu_seqlens_q` decrease or point outside `q`."""
    if "cu_seqlens_q" not in batch.arguments:
        return None
    entry, value = (
        sequence_index,
        batch.first_rows[sequence_index + 1] + 1,
    )  # so that the next offset decreases
    if data_rng.maybe_choose(0.7):
        entry = data_rng.randint(0, len(batch.queries))
        value = data_rng.draw_out_of_range(len(batch.q) + 1, batch.case.index_dtype)
    return replace_entry(batch, "cu_seqlens_q", entry, value), range(len(batch.queries) + 1), True


def exceed_tree_limit(batch, data_rng, sequence_index):
    """Assign all rows to the first sequence, so that it exceeds `MAX_TREE_QUERIES`."""
    if batch.case.tree is None or batch.case.queries is None or len(batch.q) <= MAX_TREE_QUERIES:
        return None
    changes = replace_entry(batch, "cu_seqlens_q", slice(1, None), len(batch.q))
    return changes, range(len(batch.queries) + 1), True


def plan_for_other_lengths(batch, data_rng, sequence_index):
    """Use a plan that was made while the sequence was shorter."""
    if "seq_lens" not in batch.arguments or batch.case.lengths[sequence_index] == 0:
        return None
    planned = replace_entry(
        batch, "seq_lens", sequence_index, data_rng.randrange(batch.case.lengths[sequence_index])
    )
    return {"plan": batch.ops.plan(**{**batch.arguments, **planned})}, [sequence_index], True


def plan_for_other_blocks(batch, data_rng, sequence_index):
    """Use a plan that was made while every table row equalled the sequence's."""
    if batch.case.table != "dense":
        return None
    planned = replace_entry(
        batch, "block_table", slice(None), batch.arguments["block_table"][sequence_index]
    )
    plan, _ = catch_metadata_error(lambda: batch.ops.plan(**{**batch.arguments, **planned}))
    if plan is None:
        return None
    return {"plan": plan}, range(len(batch.queries)), False


def randomise_metadata(batch, data_rng, sequence_index):
    """Write arbitrary values, in range or not, to any metadata. No result can be checked."""
    names = [name for name in METADATA_NAMES if name in batch.arguments]
    changes = {}
    for name in data_rng.sample(names, data_rng.draw_log_uniform(1, len(names))):
        flat = batch.arguments[name].flatten().clone()
        limit = max(1, len(batch.q), *batch.case.lengths)
        entry_count = min(data_rng.draw_log_uniform(1, 200), len(flat))
        values = [
            data_rng.choice(
                [
                    data_rng.draw_out_of_range(limit, flat.dtype),
                    data_rng.draw_log_uniform(1, limit) - 1,
                ]
            )
            for _ in range(entry_count)
        ]
        flat[data_rng.sample(range(len(flat)), entry_count)] = flat.new_tensor(values)
        changes[name] = flat.view(batch.arguments[name].shape)
    return changes, None, False


CORRUPTION_WEIGHTS = {
    **{
        corrupt_length: 3,
        corrupt_block_table: 4,
        corrupt_key_offsets: 5,
        corrupt_query_offsets: 3,
        exceed_tree_limit: 4,
    },
    **{plan_for_other_lengths: 2, plan_for_other_blocks: 1, randomise_metadata: 5},
}
