"""Draw circles, squares and triangles into class folders, to try an image model on. Usage: draw_shapes.py FOLDER

Place, size, angle and colours are random, so only the outline tells the classes apart.
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 112
OF_EACH_SHAPE = 50
CORNERS = {"triangle": 3, "square": 4, "circle": 60}


def picture(corners, source):
    light = tuple(source.randrange(150, 256) for _ in "RGB")
    dark = tuple(source.randrange(106) for _ in "RGB")
    background, ink = source.sample([light, dark], 2)
    radius = source.randint(SIDE // 6, SIDE // 3)
    centre = [source.randint(radius, SIDE - radius) for _ in "xy"]
    image = Image.new("RGB", (SIDE, SIDE), background)
    ImageDraw.Draw(image).regular_polygon((*centre, radius), corners, source.randrange(360), fill=ink)
    return image


source = random.Random(0)
for shape, corners in CORNERS.items():
    folder = Path(sys.argv[1], shape)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(OF_EACH_SHAPE):
        picture(corners, source).save(folder / f"{number:03}.png")
