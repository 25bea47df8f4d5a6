"""128-bit accesses to rows that do not start on a 128-bit boundary.

A row is read through a *window* that starts at the boundary before it. The vectors that lie wholly
within the row move at full width, and the few numbers at its two ends move one by one. With
VECTOR = 1, the window is the row.
"""

import triton
import triton.language as tl


@triton.jit
def open_windows(
    row: tl.tensor, works: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr
) -> tuple:
    """The column of each slot, which slots are in their row, and the windows themselves."""
    slot = tl.arange(0, BLOCK)[None, :]
    if VECTOR == 1:
        base, column = row * WIDTH, slot
        inside = works[:, None] & (slot < WIDTH)
        whole = inside
    else:
        base = row * WIDTH // VECTOR * VECTOR
        skew = (row * WIDTH - base).to(tl.int32)[:, None]
        column = slot - skew
        inside = works[:, None] & (column >= 0) & (column < WIDTH)
        low, high = (skew + VECTOR - 1) // VECTOR * VECTOR, (skew + WIDTH) // VECTOR * VECTOR
        whole = works[:, None] & (slot >= low) & (slot < high)
    return column, inside, (base, slot, whole, inside & ~whole)


@triton.jit
def load_rows(table: tl.tensor, windows: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """The rows, with 0 in the other slots."""
    base, slot, whole, ends = windows
    rows = tl.load((table + base)[:, None] + slot, whole, other=0.0)
    if VECTOR > 1:
        rows = tl.where(ends, tl.load((table + base)[:, None] + slot, ends, other=0.0), rows)
    return rows


@triton.jit
def store_rows_(table: tl.tensor, rows: tl.tensor, windows: tl.tuple, VECTOR: tl.constexpr) -> None:
    base, slot, whole, ends = windows
    tl.store((table + base)[:, None] + slot, rows, whole)
    if VECTOR > 1:
        tl.store((table + base)[:, None] + slot, rows, ends)
