"""Size limits that all backends share. Sums of lengths, positions and windows then fit int32."""

MAX_LENGTH = 1 << 29
MAX_WINDOW = 1 << 30
MAX_TREE_QUERIES = 64  # the bits of an entry of `tree_mask`
