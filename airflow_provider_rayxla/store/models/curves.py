"""Metric curves for the UI, downsampled to a bounded size in a way that keeps their spikes."""

import zlib
from collections.abc import Mapping, Sequence

Point = tuple[int, float | None]

# Together these keep a progress document under 100 KB.
_MOST_CURVES = 40
_MOST_POINTS = 2400
_MOST_PER_CURVE = 600
_LONGEST_NAME = 80


def thin(points: Sequence[Point], most: int) -> list[Point]:
    """Downsample to at most `most` points: both ends, and the lowest and highest point in each range of steps.

    None, which stands for a value that is not finite, counts as the highest.
    """
    if len(points) <= most:
        return list(points)
    count = (most - 2) // 2
    first, span = points[0][0], points[-1][0] - points[0][0] + 1
    stretches: dict[int, list[int]] = {}
    for index, (step, _) in enumerate(points):
        stretches.setdefault((step - first) * count // span, []).append(index)

    def height(index: int) -> float:
        value = points[index][1]
        return float("inf") if value is None else value

    kept = {0, len(points) - 1} | {pick(indices, key=height) for indices in stretches.values() for pick in (min, max)}
    return [points[index] for index in sorted(kept)]


class Curves:
    def __init__(self, series: Mapping[str, Sequence[Sequence[float | None]]] | None = None, until: int = 0) -> None:
        """Continue stored curves from step `until`. Later points are dropped, because those steps will be repeated."""
        self.series: dict[str, list[Point]] = {
            name: [(int(step), value) for step, value in points if step is not None and step <= until]
            for name, points in (series or {}).items()
        }
        self.omitted: set[str] = set()

    def extend(self, name: str, points: Sequence[Point]) -> None:
        if len(name) > _LONGEST_NAME:
            # Long names often start alike, so a checksum keeps the shortened names distinct.
            name = f"{name[: _LONGEST_NAME - 10]}… {zlib.crc32(name.encode()):08x}"
        if name in self.series or name == "loss" or len(self.series) < _MOST_CURVES:
            short = [(step, value if value is None else float(f"{value:.5g}")) for step, value in points]
            self.series.setdefault(name, []).extend(short)
        else:
            self.omitted.add(name)

    def bounded(self) -> dict[str, list[Point]]:
        most = min(_MOST_PER_CURVE, _MOST_POINTS // max(1, len(self.series)))
        self.series = {name: thin(points, most) for name, points in self.series.items()}
        return {name: list(points) for name, points in self.series.items()}
