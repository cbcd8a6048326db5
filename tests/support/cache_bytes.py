"""The memory layouts of engines' caches and of the quantised formats, without pagedkv."""

import math

import torch

from tests.support import reference

FP8_NAN, SCALE_NAN = 0x7F, 0xFF  # fill bytes that decode to NaN


def create_nan_tensor(shape, dtype, device, byte=FP8_NAN):
    """Return NaNs of `shape` and `dtype` on `device`. A uint8 tensor is filled with `byte`."""
    return torch.full(shape, byte if dtype == torch.uint8 else math.nan, dtype=dtype, device=device)


def pack_quantised_blocks(rows):
    """Return the int8 or int4 cache that stores `rows`.

    `rows` is `[blocks, block_size, heads, bytes]`: each row's codes, then four bytes of scale and
    offset.
    """
    block_count, block_size, head_count, _ = rows.shape
    by_head = rows.transpose(1, 2)
    padding_bytes = block_size * (16 // math.gcd(block_size, 4) - 4)
    padding = create_nan_tensor(
        (block_count, head_count, padding_bytes), rows.dtype, rows.device, SCALE_NAN
    )
    sections = (by_head[..., :-4].flatten(2), by_head[..., -4:].flatten(2), padding)
    return torch.cat(sections, 2).view(block_count, block_size, head_count, -1)


def assert_same_bytes(actual, expected, label):
    """Compare the quantised caches `actual` and `expected`.

    A failure starts with `label` and lists the differences by block, head, token and byte.
    """
    block_count, block_size, head_count, row_bytes = expected.shape
    code_bytes = row_bytes - 16 // math.gcd(block_size, 4)
    sizes = [block_size * size for size in (code_bytes, 4, row_bytes - code_bytes - 4)]
    split_caches = [
        cache.reshape(block_count, head_count, -1).split(sizes, 2) for cache in (actual, expected)
    ]
    for index, name in ((1, "scales and offsets"), (0, "codes"), (2, "padding")):
        shape = (block_count, head_count, block_size, sizes[index] // block_size)
        sections = [side[index].reshape(shape) for side in split_caches]
        reference.assert_same_bits(*sections, f"{label}: the {name}, [block, head, token, byte] of")


def apply_layout(k, v, layout):
    """Return the values of the contiguous caches `k` and `v`, stored in `layout`."""
    if layout == "view":
        return k, k[..., : v.shape[-1]]
    if layout == "interleaved":
        return torch.stack([k, v], 1).unbind(1)
    if layout == "head-major":
        return [cache.transpose(-3, -2).contiguous().transpose(-3, -2) for cache in (k, v)]
    if layout == "halves":
        return torch.cat([k, v], -1).split([k.shape[-1], v.shape[-1]], -1)
    if layout == "layer":
        fillers = [create_nan_tensor(cache.shape, cache.dtype, cache.device) for cache in (k, v)]
        return [
            torch.stack([filler, cache, filler], -3)[..., 1, :, :]
            for filler, cache in zip(fillers, (k, v))
        ]
    if layout == "packed":
        vectors = k.unflatten(3, (-1, 16 // k.element_size()))
        return vectors.permute(0, 2, 3, 1, 4).contiguous(), v.permute(0, 2, 3, 1).contiguous()
    assert layout == "contiguous"
    return k, v
