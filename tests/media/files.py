"""Images and clips with planted labels."""

import csv

import numpy as np
import soundfile
from PIL import Image

COLOURS = ("blue", "red")
PITCHES = {"low": 300, "high": 2500}


def noise(seed, height=20, width=24):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def save_image(levels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (levels if isinstance(levels, Image.Image) else Image.fromarray(levels)).save(path, **options)
    return path


def coloured(folder, count, seed=0, mislabelled=0):
    """Class folders of noise that leans to one colour. The first few of each have the other's."""
    for number in range(count):
        for side, colour in enumerate(COLOURS):
            levels = noise((seed, side, number)) // 2
            levels[..., 2 * (side ^ (number >= mislabelled))] += 100
            save_image(levels, folder / colour / f"{number:03}.png")
    return folder


def tone(pitch, seconds, rate=16_000):
    return (0.4 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def save_sound(samples, path, rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def spoken(folder, takes, seed=0):
    """A metadata.csv of low and high tones by six speakers, each with a hum of their own."""
    source, rows = np.random.default_rng(seed), []
    for speaker in range(6):
        for name, pitch in PITCHES.items():
            for take in range(takes):
                seconds = source.choice([0.1, 0.15, 0.2])
                sound = tone(pitch, seconds, 8000) + 0.2 * tone(800 + 200 * speaker, seconds, 8000)
                file = f"wav/{name}_{speaker}_{take}.wav"
                save_sound(sound + source.normal(0, 0.02, len(sound)), folder / file, 8000)
                rows.append((file, name, f"speaker {speaker}"))
    return write_table(folder / "metadata.csv", [("file_name", "pitch", "speaker"), *rows])


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path
