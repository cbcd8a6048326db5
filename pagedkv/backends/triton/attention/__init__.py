"""The Triton attention kernel and its launch.

The device functions of this package share these parameters. Ranges exclude their end.

    C                          the compile-time constants; `config.py` defines them
    q, k, v, ..., out, lse     pointers to the fields of `AttentionTensors`; null if absent
    seq, seq_count             a sequence's index, and the batch size
    token_count                the rows of `q`
    entry_count                the entries of a block table row or of a flat table, or unpaged keys
    block_size, block_count    the tokens per cache block, and the blocks in the cache
    window_left, window_right  position p attends to keys p - window_left to p + window_right
    min_rows, max_rows         the launch processes sequences whose row count is in this range,
                               inclusive; a row is a (token, query head of the GQA group) pair
    tile_budget                the maximum number of work tiles of split sequences
    split_rate                 splits per key; 0 if `cu_seqlens_q` is invalid
    query_count, length        a sequence's query tokens and keys; -1 keys if it is invalid
    q_offset, kv_start         the position of its first query, and its first visible key
    first_row, first_entry     its first token in `q`, and its first entry in a flat table
    valid                      a mask of the lanes or rows that exist
    partials                   the split-KV workspace
    error_flag, op_code        a kernel stores `op_code` in `error_flag` for invalid metadata
"""
