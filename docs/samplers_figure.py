"""Draws docs/samplers.svg from what the samplers really pick. Run: python docs/samplers_figure.py"""

from fractions import Fraction
from pathlib import Path

import numpy as np

from sureframe import AtFps, Fractions, Timestamps, Uniform, Views, Window
from sureframe.sampling.slots import SamplingContext
from sureframe.sampling.timeline import Timeline

SAMPLERS = {
    "Uniform(6)": Uniform(6),
    'Uniform(6, "start")': Uniform(6, "start"),
    'Uniform(6, "center")': Uniform(6, "center"),
    'Uniform(6, "random")': Uniform(6, "random"),
    "Fractions([0, 0.25, 1])": Fractions([0, 0.25, 1]),
    "Timestamps([0.5, 1.2])": Timestamps([0.5, 1.2]),
    "AtFps(4)": AtFps(4),
    'Window(6, 2, at="center")': Window(6, 2, at="center"),
    "Views(Window(4, 2), 3)": Views(Window(4, 2), 3),
}


def draw():
    video, height = (
        SamplingContext(Timeline(np.arange(60), Fraction(1, 30), Fraction(2))),
        36 + 24 * len(SAMPLERS),
    )
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 770 {height}" font-family="monospace" font-size="13">'
    yield f'<rect width="770" height="{height}" fill="#fff"/><text x="220" y="18">60 frames at 30 fps</text>'
    for row, (name, sampler) in enumerate(SAMPLERS.items()):
        y, picked = 28 + 24 * row, sampler.pick(video).indices
        cells = (
            f'<path d="M{220 + 9 * n} {y}h7v17h-7" fill="#{"26a" if n in picked else "ddd"}"/>'
            for n in range(60)
        )
        yield f'<text x="8" y="{y + 13}">{name}</text>{"".join(cells)}'
    yield "</svg>\n"


if __name__ == "__main__":
    Path(__file__).with_name("samplers.svg").write_text("\n".join(draw()))
