"""Draws a run as one SVG: a bar for each speed against a peer, and a tick for its target."""

from html import escape

from bench.report import Section, Verdict

WIDTH, LABEL_WIDTH, FIGURE_WIDTH, ROW_HEIGHT = 760, 430, 50, 22
STYLE = (
    "text { font: 12px sans-serif; fill: #222; dominant-baseline: middle } "
    ".met { fill: #2a7ab0 } .missed { fill: #d9822b } line { stroke: #222 }"
)


def draw_bar(label: str, verdict: Verdict, y: int, scale: float) -> str:
    tick = LABEL_WIDTH + scale * verdict.target
    return (
        f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(label)}</text>'
        f'<rect class="{"met" if verdict.met else "missed"}" x="{LABEL_WIDTH}" y="{y - 7}" '
        f'width="{scale * verdict.ratio:.0f}" height="14"/>'
        f'<line x1="{tick:.0f}" x2="{tick:.0f}" y1="{y - 10}" y2="{y + 10}"/>'
        f'<text x="{WIDTH - FIGURE_WIDTH + 8}" y="{y}">{verdict.ratio:.2f}&#215;</text>'
    )


def draw_chart(sections: dict[str, Section]) -> str:
    bars = [
        (f"{name} \N{EM DASH} {verdict.measure}", verdict)
        for name, section in sections.items()
        for verdict in section.verdicts
        if verdict.bound != "at most"
    ]
    longest = max((max(each.ratio, each.target) for _, each in bars), default=1)
    scale = (WIDTH - LABEL_WIDTH - FIGURE_WIDTH) / longest
    height = ROW_HEIGHT * (len(bars) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}">',
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABEL_WIDTH}" y="{ROW_HEIGHT}">Longer is faster. A tick is the target.</text>',
        *(draw_bar(*bar, ROW_HEIGHT * row, scale) for row, bar in enumerate(bars, start=2)),
        "</svg>\n",
    ]
    return "\n".join(lines)
