"""Draws docs/speed.svg from the out/sampling.json that sampling.py leaves."""

import json
from pathlib import Path

LEFT, UNIT, ROW = 170, 210, 22


def draw(results):
    height = 58 + ROW * len(results)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="13">'
    yield f'<rect width="760" height="{height}" fill="#fff"/>'
    yield '<text x="10" y="20" font-weight="bold">Speed against the fastest peer (one core, cold index)</text>'
    for row, result in enumerate(results):
        lead, peer, y = result["lead"], result["peer"], 34 + ROW * row
        name = f"{Path(result['clip']).stem}, T={result['frames']}"
        colour = "#2f6fb0" if lead >= 1 else "#b26a00"
        yield f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>'
        yield f'<rect x="{LEFT}" y="{y}" width="{lead * UNIT:.0f}" height="{ROW - 5}" fill="{colour}"/>'
        yield f'<text x="{LEFT + max(1, lead) * UNIT + 6:.0f}" y="{y + 13}">{lead:.2f}x {peer}</text>'
    yield f'<path d="M{LEFT + UNIT} 30V{height - 22}" stroke="#111" stroke-dasharray="3"/>'
    yield f'<text x="{LEFT + UNIT}" y="{height - 8}" text-anchor="middle">as fast as the peer</text></svg>\n'


if __name__ == "__main__":
    found = json.loads(Path("out", "sampling.json").read_text())["results"]
    Path("docs", "speed.svg").write_text(
        "\n".join(draw([result for result in found if result["cores"] == 1]))
    )
