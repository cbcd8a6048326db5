# mypy: allow-untyped-defs
"""Dequantise int8 and int4 rows, whose bytes `pagedkv/formats/integer.py` defines.

Tiles are `[rows, channels]`. `rows` and `factors` are columns of byte pointers, to the codes and to
the (scale, offset) pairs. Rows that are not `valid` read as zeros.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.runtime.compat import inline_asm_elementwise, interleave


@triton.jit
def locate_factors(rows, block_offset, block_size, L: tl.constexpr):
    """Return pointers to the factors of `rows`, at `block_offset` in blocks of `block_size`."""
    return rows + ((block_size - block_offset).to(tl.int64) * L.TOKEN_STRIDE + block_offset * 4)


@triton.jit
def get_nibble_index(channel):
    """Return which nibble of its 32-bit word holds the int4 `channel`."""
    return ((channel >> 1) & 3) | ((channel & 1) << 2)


@triton.jit
def get_byte_index(channel):
    """Return which byte of its row holds the int4 `channel`."""
    return (channel >> 3) * 4 + (get_nibble_index(channel) >> 1)


@triton.jit
def _load_factors(factors, valid, L: tl.constexpr):
    if L.ALIGNED:
        word = tl.load(factors.to(tl.pointer_type(tl.int32)), mask=valid[:, None], other=0)
    else:
        word = tl.zeros(factors.shape, tl.int32)
        for byte in tl.static_range(4):
            word |= tl.load(factors + byte, mask=valid[:, None], other=0).to(tl.int32) << 8 * byte
    return (word << 16).to(tl.float32, bitcast=True), (word & -65536).to(tl.float32, bitcast=True)


@triton.jit
def dequantise_rows(rows, factors, valid, channel, mask, L: tl.constexpr):
    """Return the float32 values of `rows` under `mask`. `channel` broadcasts to the tile."""
    if L.BITS == 8:
        levels = tl.load(rows + channel, mask=mask, other=0).to(tl.int32) ^ 0x80
        zero = 128
    else:
        byte = tl.load(rows + get_byte_index(channel), mask=mask, other=0)
        levels = (byte.to(tl.int32) >> (get_nibble_index(channel) & 1) * 4) & 15
        zero = -16
    # With the exponent of 2^23 the mantissa is an integer, which is faster than a conversion.
    levels = (levels | 0x4B000000).to(tl.float32, bitcast=True) - (zero + (1 << 23))
    scale, offset = _load_factors(factors, valid, L)
    return offset + scale * levels


@triton.jit
def _multiply_add(a, b, c, L: tl.constexpr):
    """Return `a * b + c` for 16-bit floats: two per instruction, rounded once."""
    b, c = tl.broadcast_to(b, a.shape), tl.broadcast_to(c, a.shape)
    if not L.INLINE_PTX:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    else:
        code: tl.constexpr = (
            "fma.rn.f16x2 $0, $1, $2, $3;"
            if a.dtype == tl.float16
            else "fma.rn.bf16x2 $0, $1, $2, $3;"
        )
        result = inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    return result


@triton.jit
def _split_words(words, dtype: tl.constexpr):
    return interleave(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _spread_bytes(words, HIGH: tl.constexpr, L: tl.constexpr):
    """Return twice as many words, with each byte of `words` paired with the high byte `HIGH`."""
    high = tl.full(words.shape, HIGH, tl.int32)
    if L.INLINE_PTX:
        first, second = inline_asm_elementwise(
            "prmt.b32 $0, $2, $3, 0x4140; prmt.b32 $1, $2, $3, 0x4342;",
            "=&r,=&r,r,r", [words, high], (tl.int32, tl.int32), True, 1,
        )  # fmt: skip
    else:
        first = (words & 0xFF) | ((words & 0xFF00) << 8) | high * 0x01000100
        second = ((words >> 16) & 0xFF) | ((words >> 8) & 0xFF0000) | high * 0x01000100
    return interleave(first, second)


@triton.jit
def _select_bits(words, MASK: tl.constexpr, OTHERS: tl.constexpr, L: tl.constexpr):
    """Return `words & MASK | OTHERS` in one instruction, where the compiler would use two."""
    if L.INLINE_PTX:
        mask, others = tl.full(words.shape, MASK, tl.int32), tl.full(words.shape, OTHERS, tl.int32)
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        selected = inline_asm_elementwise(
            code, "=r,r,r,r", [words, mask, others], tl.int32, True, 1
        )
    else:
        selected = words & MASK | OTHERS
    return selected


@triton.jit
def dequantise_words(
    rows, factors, valid, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr,
    L: tl.constexpr,
):  # fmt: skip
    """Dequantise `WIDTH` channels from `FIRST` to a 16-bit `dtype`, two codes per instruction.

    Codes are inserted into mantissas. They become fractions, so that the scale is multiplied up and
    float16 represents a small one exactly.
    """
    CODES: tl.constexpr = 32 // L.BITS
    word = FIRST // CODES + tl.arange(0, WIDTH // CODES)
    mask = valid[:, None]
    if FIRST + WIDTH > L.DIM:
        mask = mask & (word // 4 < L.DIM // CODES // 4)[None, :]
    words = tl.load(rows.to(tl.pointer_type(tl.int32)) + word[None, :], mask=mask, other=0)
    scale, offset = _load_factors(factors, valid, L)
    if L.BITS == 8:
        # The ULP of this float is 1/64, and a code's sign bit adds 2 to it.
        pairs = _spread_bytes(words, 0x4C if dtype == tl.float16 else 0x40, L)
        sizes, signs = (
            _split_words(pairs & 0x7F7F7F7F, dtype),
            _split_words(pairs & 0x7F807F80, dtype),
        )
        levels = _multiply_add(signs, tl.full([1, 1], -1, dtype), sizes, L)
        scale *= 64
    else:
        # A code in the high bits of a mantissa gives 1 + code / 16.
        SHIFT: tl.constexpr = 6 if dtype == tl.float16 else 3
        ONES: tl.constexpr = 0x3C003C00 if dtype == tl.float16 else 0x3F803F80
        even = interleave(words << SHIFT, words >> (8 - SHIFT))
        odd = interleave(words << 2 if SHIFT == 6 else words >> 1, words >> (12 - SHIFT))
        levels = _split_words(
            _select_bits(interleave(even, odd), 0x000F000F << SHIFT, ONES, L), dtype
        )
        scale *= 16
    return _multiply_add(levels, scale.to(dtype), offset.to(dtype), L)
