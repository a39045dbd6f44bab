"""The softmax of Blackwell's attention kernel: the tuning table's, or else the heuristic's."""

from __future__ import annotations

import tirx
from kernellib.attention.sm100_heuristics import Sm100Config
from kernellib.host.tuning import Table


@tirx.heuristic
def tuned_config(table: Table, usual: Sm100Config, dim_qk: int, dim_v: int, fp8: bool, target: str) -> Sm100Config:
    """What is best for a main loop does not depend on the lengths, so all shapes with the same tiles share an entry."""

    def candidates() -> list[Sm100Config]:
        others = [usual._replace(late_strips=0)] if usual.late_strips else []
        others += [usual._replace(mma_warps=1)] if usual.mma_warps > 1 else []
        return others + [usual._replace(polynomials=usual.tile_n * eighths // 8) for eighths in range(4)]

    return table.choose(f"attention(dim_qk={dim_qk}, dim_v={dim_v}, fp8={fp8}, {usual}) on {target}", usual, candidates)
