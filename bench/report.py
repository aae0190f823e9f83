#!/usr/bin/env python3
"""Turn bench/results/*.csv into the table in docs/benchmarks.md and the chart docs/speed.svg."""

import csv
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from html import escape
from pathlib import Path

RESULTS = Path(__file__).resolve().parent / "results"
DOCS = RESULTS.parent.parent / "docs"
TABLE_START, TABLE_END = "<!-- bench/report.py writes from here -->", "<!-- to here -->"
TESTS = ("decode", "prefill")
# These lead the table and the chart.
FIRST_ROUTES = ("cuda", "vulkan")
FIRST_MODELS = ("Qwen4", "Qwen3.5", "Gemma4", "gpt-oss")


@dataclass(frozen=True)
class Row:
    """One model on one device. Rates are tokens a second, and are empty where not measured."""

    hardware: str
    route: str
    model: str
    case: str
    decode: str
    peer_decode: str
    prefill: str
    peer_prefill: str
    peer: str
    method: str

    @property
    def key(self) -> tuple[str, ...]:
        return self.hardware, self.route, self.model, self.case

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.model, self.case)))

    def rates(self, test: str) -> tuple[float, float] | None:
        """Surefoot's rate and the peer's."""
        ours, theirs = getattr(self, test), getattr(self, f"peer_{test}")
        return (float(ours), float(theirs)) if ours and theirs else None


def read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = [line for line in csv.reader(file) if line]
    columns = [field.name for field in fields(Row)]
    if lines[:1] != [columns] or any(len(line) != len(columns) for line in lines):
        raise SystemExit(f"Every line of {path} needs these columns: {','.join(columns)}")
    return [Row(*line) for line in lines[1:]]


def merge(path: Path, new: Row) -> None:
    """Adds a row to a file, in place of any for the same device, model and case."""
    rows = {row.key: row for row in [*(read(path) if path.exists() else []), new]}
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(asdict(new)), lineterminator="\n")
        writer.writeheader()
        writer.writerows(asdict(row) for row in rows.values())


def rank(name: str, firsts: tuple[str, ...]) -> int:
    return next((at for at, start in enumerate(firsts) if name.startswith(start)), len(firsts))


def by_device(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda it: (rank(it.route, FIRST_ROUTES), rank(it.model, FIRST_MODELS))):
        groups.setdefault(f"{row.hardware}: {row.route}", []).append(row)
    return groups


def figure(rate: float) -> str:
    return f"{rate:,.1f}" if rate < 100 else f"{rate:,.0f}"


def ratio(ours: float, theirs: float) -> str:
    """Rounded down, so that a narrow loss never reads as a draw."""
    return f"{math.floor(100 * ours / theirs + 1e-9) / 100:.2f}×"


def table(rows: list[Row]) -> Iterator[str]:
    for device, group in by_device(rows).items():
        methods = dict.fromkeys(f"Against {row.peer}; {row.method}." for row in group)
        yield from (f"### {device}", "", " ".join(methods), "")
        yield "| Model | Decode | llama.cpp | Ratio | Prefill | llama.cpp | Ratio |"
        yield "|---|--:|--:|--:|--:|--:|--:|"
        for row in group:
            cells = [row.label.replace("|", "\\|")]
            for rates in map(row.rates, TESTS):
                slower = " **slower**" if rates and rates[0] < rates[1] else ""
                cells += [*map(figure, rates), ratio(*rates) + slower] if rates else [""] * 3
            yield f"| {' | '.join(cells)} |"
        yield ""


INK, FAINT, FASTER, SLOWER = "#1f2328", "#59636e", "#2b6cb0", "#d9640f"
MARGIN, LABEL_WIDTH, BAR_WIDTH, NOTE_WIDTH, LINE = 20, 290, 190, 175, 21


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " "}{style}>{escape(words)}</text>'


def chart(rows: list[Row]) -> Iterator[str]:
    """A bar for each ratio, all on one scale that starts at zero, with a line where llama.cpp stands."""
    ratios = [rates[0] / rates[1] for row in rows for rates in map(row.rates, TESTS) if rates]
    unit = BAR_WIDTH / max([2.0, *ratios])
    lefts = [MARGIN + LABEL_WIDTH + column * (BAR_WIDTH + NOTE_WIDTH) for column in range(len(TESTS))]
    groups, top = by_device(rows), 84
    width, height = lefts[-1] + BAR_WIDTH + NOTE_WIDTH, top + LINE * len(rows) + 32 * len(groups) + MARGIN
    title = "Surefoot's speed as a multiple of llama.cpp's"
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img"'
        f' viewBox="0 0 {width} {height}" fill="{INK}"'
        ' font-family="Helvetica, Arial, sans-serif" font-size="13">'
    )
    yield f'<title>{title}</title><rect width="100%" height="100%" rx="6" fill="#fff"/>'
    yield text(MARGIN, 30, title, 'font-size="17" font-weight="bold"')
    legend = "The black line is llama.cpp. Blue is faster, orange is slower. In grey, tokens a second."
    yield text(MARGIN, 50, legend, f'fill="{FAINT}"')
    yield from (
        text(left, top - 4, test.title(), 'font-weight="bold"')
        for left, test in zip(lefts, TESTS, strict=True)
    )
    y = top
    for device, group in groups.items():
        yield f'<path d="M{MARGIN} {y + 5}H{width - MARGIN}" stroke="#d1d9e0"/>'
        yield text(MARGIN, y + 23, device, 'font-weight="bold"')
        y += 32
        for row in group:
            yield text(MARGIN, y + 14, row.label)
            for left, rates in zip(lefts, map(row.rates, TESTS), strict=True):
                if rates is None:
                    yield text(left, y + 14, "not measured", f'fill="{FAINT}" font-size="11"')
                    continue
                length, colour = unit * rates[0] / rates[1], FASTER if rates[0] >= rates[1] else SLOWER
                end = left + max(length, unit) + 6
                yield f'<rect x="{left}" y="{y + 2}" width="{length:.1f}" height="15" fill="{colour}"/>'
                yield f'<path d="M{left + unit:.1f} {y - 1}v{LINE}" stroke="#000" stroke-width="1.5"/>'
                yield text(end, y + 14, ratio(*rates), f'font-weight="bold" fill="{colour}"')
                yield text(
                    end + 46, y + 14, " vs ".join(map(figure, rates)), f'fill="{FAINT}" font-size="11"'
                )
            y += LINE
    yield "</svg>\n"


def write() -> None:
    rows = [row for path in sorted(RESULTS.glob("*.csv")) for row in read(path)]
    page = DOCS / "benchmarks.md"
    old = page.read_text(encoding="utf-8")
    section = "\n".join([TABLE_START, "", *table(rows), TABLE_END])
    new, found = re.subn(f"{re.escape(TABLE_START)}.*?{TABLE_END}", lambda _: section, old, flags=re.DOTALL)
    if found != 1:
        raise SystemExit(f"{page} needs the lines {TABLE_START} and {TABLE_END}, once.")
    page.write_text(new, encoding="utf-8")
    (DOCS / "speed.svg").write_text("\n".join(chart(rows)), encoding="utf-8")


if __name__ == "__main__":
    write()
