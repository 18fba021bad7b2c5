"""Draws the lines that race.py prints as an SVG chart: `scripts/bench race | python3 bench/race/chart.py`."""

import json
import math
import sys

LEFT, TOP, ROW, DOUBLING = 170, 46, 22, 80
TICKS = [0.5, 1, 2, 4, 8, 16, 32]
AHEAD, BEHIND = "#2f7d5b", "#c2452d"


def place(ratio: float) -> float:
    return round(LEFT + DOUBLING * math.log2(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0]), 1)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def chart(speedups: dict[str, float]) -> str:
    width, height = place(TICKS[-1]) + 60, TOP + ROW * len(speedups) + 8
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>', text(LEFT, 16, "Times as fast as the fastest peer")]
    for tick in TICKS:
        parts += [f'<path d="M{place(tick)} {TOP - 4}V{height}" stroke="#ddd"/>', text(place(tick), TOP - 9, f"{tick}×", "middle")]
    for number, (job, speedup) in enumerate(speedups.items()):
        y, (start, end) = TOP + ROW * number, sorted([place(1), place(speedup)])
        parts.append(f'<path d="M{start} {y + 10}H{end}" stroke="{AHEAD if speedup >= 1 else BEHIND}" stroke-width="14"/>')
        parts += [text(LEFT - 12, y + 14, job, "end"), text(end + 5, y + 14, f"{speedup:.1f}×")]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>"])


if __name__ == "__main__":
    print(chart({result["job"]: result["speedup"] for result in map(json.loads, sys.stdin)}))
