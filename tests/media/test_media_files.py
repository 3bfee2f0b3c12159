"""Finding, decoding and refusing image and sound files."""

import json
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import layerprobe as lp
from tests.internals import images, make_folds, sounds, targets_of
from tests.internals import sounds as spectrum
from tests.media import files

UPRIGHT = files.noise(0)


def file_at(path):
    return lp.read(path).texts[0].file


def seen(path, **options):
    return np.asarray(images.pixels(lp.read(path, **options).texts[0].file))


def refusal(source, **options):
    with pytest.raises(lp.LayerprobeError) as raised:
        lp.read(source, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, np.rot90(UPRIGHT, 2)), (6, np.rot90(UPRIGHT)), (8, np.rot90(UPRIGHT, -1)), (2, UPRIGHT[:, ::-1])],
)
def test_exif_turns_an_image_upright(orientation, stored, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("a.png", "a.tiff"):
        assert np.array_equal(seen(files.save_image(stored.copy(), tmp_path / name, exif=exif)), UPRIGHT)
    photo = seen(files.save_image(stored.copy(), tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0))
    assert np.abs(photo.astype(int) - UPRIGHT).max() < 8


def test_grey_of_8_and_16_bits_keeps_its_levels(tmp_path):
    grey = UPRIGHT[..., 0]
    for name, levels in {"8.png": grey, "16.png": grey.astype(np.uint16) * 257}.items():
        assert np.array_equal(seen(files.save_image(levels, tmp_path / name)), np.dstack([grey] * 3))
    assert "32-bit" in refusal(files.save_image(grey.astype(np.float32), tmp_path / "float.tiff"))


@pytest.mark.parametrize(
    ("name", "kind", "white"),
    [
        ("a.png", np.uint16, 4095),
        ("a.png", np.uint16, 255),
        ("a.tiff", np.int32, 255),
        ("a.tiff", np.int32, 2**20),
        ("a.tiff", np.float32, 1),
    ],
)
def test_other_depths_need_their_white_level(name, kind, white, tmp_path):
    grey = UPRIGHT[..., 0]
    path = files.save_image((grey * (white / 255) + (kind != np.float32) / 2).astype(kind), tmp_path / name)
    assert str(path) in refusal(path)
    assert "white_level" in refusal(path)
    assert np.array_equal(seen(path, white_level=white)[..., 0], grey)
    assert "higher `white_level`" in refusal(path, white_level=white / 2)


@pytest.mark.parametrize(
    ("bits", "zero_is_black", "levels"), [(12, 1, b"\x11\x1f\xff"), (16, 0, b"\xee\xee\0\0")]
)
def test_a_tiff_may_state_its_own_white(bits, zero_is_black, levels, tmp_path):
    tags = {256: 2, 257: 1, 258: bits, 262: zero_is_black, 273: 8, 279: len(levels)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tiff").write_bytes(b"II*\0\x0c\0\0\0" + levels.ljust(4) + b"\6\0" + entries + bytes(4))
    assert seen(tmp_path / "a.tiff")[0, :, 0].tolist() == [17, 255]


def test_a_pgm_states_its_own_white(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 4095 \x01\x11\x0f\xff")
    assert seen(tmp_path / "a.pgm")[0, :, 0].tolist() == [17, 255]


def test_all_images_share_one_white(tmp_path):
    for name, level in {"bright": 65_535, "dark": 2570}.items():
        files.save_image(np.full((4, 4), level, dtype=np.uint16), tmp_path / name / "a.png")
    assert [images.pixels(text.file).getpixel((0, 0))[0] for text in lp.read(tmp_path).texts] == [255, 10]
    assert "`white_level=4095` if the images have 12 bits" in refusal(tmp_path / "dark" / "a.png")


def test_levels_below_black_are_refused(tmp_path):
    path = files.save_image(np.array([[-1000, 400]], dtype=np.int32), tmp_path / "a.tiff")
    assert "no fixed black" in refusal(path, white_level=400)


def colour_png(levels, path):
    """Pillow cannot write 16-bit colour."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", levels.shape[1], len(levels), 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def test_colour_of_16_bits_is_read_only_if_it_fills_them(tmp_path):
    assert np.array_equal(seen(colour_png(UPRIGHT.astype(int) * 257, tmp_path / "a.png")), UPRIGHT)
    crushed = colour_png(UPRIGHT.astype(int) * 16, tmp_path / "b.png")
    assert "nearly black" in refusal(crushed)
    assert "Save it in 8 bits" in refusal(crushed, white_level=4095)


@pytest.mark.parametrize("orientation", [(3, 1, b"\6\0\0\0"), (2, 2, b"6\0\0\0")])
def test_an_exif_tag_of_the_wrong_type_does_no_harm(orientation, tmp_path):
    tags = [(0x0112, *orientation), (0x011A, 2, 3, b"72\0\0")]  # a resolution is a fraction, and this is text
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    assert np.array_equal(seen(files.save_image(np.rot90(UPRIGHT), tmp_path / "a.png", exif=exif)), UPRIGHT)


def test_any_failure_of_a_decoder_names_the_file(tmp_path, monkeypatch):
    path = files.save_image(UPRIGHT, tmp_path / "a.png")
    monkeypatch.setattr(Image.Image, "getexif", lambda image: struct.unpack("I", b""))
    assert f"{path} cannot be decoded" in refusal(path)


def test_what_is_transparent_is_white(tmp_path):
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 128]]], dtype=np.uint8)
    assert seen(files.save_image(rgba, tmp_path / "a.png")).tolist() == [
        [[255] * 3, [0] * 3, [255, 127, 127]]
    ]
    assert seen(files.save_image(rgba[:, :2, 2:], tmp_path / "grey.png")).tolist() == [[[255] * 3, [0] * 3]]
    palette = Image.fromarray(np.array([[0, 1]], dtype=np.uint8)).convert("P")
    assert seen(files.save_image(palette, tmp_path / "b.png", transparency=0)).tolist() == [
        [[255] * 3, [1] * 3]
    ]


@pytest.mark.parametrize(("rate", "name"), [(8000, "a.wav"), (16_000, "a.aiff"), (44_100, "a.flac")])
def test_stereo_at_any_rate_becomes_the_same_mono_sound(rate, name, tmp_path):
    stereo = np.stack([files.tone(440, 0.2503, rate), files.tone(1000, 0.2503, rate)], axis=1)
    file = file_at(files.save_sound(stereo, tmp_path / name, rate))
    heard, expected = sounds.samples(file, 16_000), (files.tone(440, 0.25) + files.tone(1000, 0.25)) / 2
    assert len(heard) == file.samples_at(16_000)
    np.testing.assert_allclose(heard[100:3900], expected[100:3900], atol=2e-3)


@pytest.mark.parametrize("suffix", ["jpg", "bmp", "gif", "tif", "webp", "avif", "ppm"])
def test_each_image_format_keeps_its_colour(suffix, tmp_path):
    orange = np.full((8, 8, 3), (250, 120, 10), dtype=np.uint8)
    np.testing.assert_allclose(
        seen(files.save_image(orange, tmp_path / f"a.{suffix}")).astype(int), orange, atol=6
    )


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mp3", {}),
        ("ogg", {}),
        ("au", {}),
        ("sph", {"format": "NIST"}),
        ("opus", {"format": "OGG", "subtype": "OPUS"}),
    ],
)
def test_each_sound_format_keeps_its_pitch(suffix, options, tmp_path):
    file = file_at(files.save_sound(files.tone(440, 1), tmp_path / f"a.{suffix}", **options))
    assert np.abs(np.fft.rfft(sounds.samples(file, 16_000), 16_000)).argmax() == 440


def test_a_pitch_too_high_for_the_model_is_filtered_and_not_folded_down(tmp_path):
    file = file_at(files.save_sound(files.tone(15_000, 0.2, 48_000), tmp_path / "a.wav", 48_000))
    assert np.abs(sounds.samples(file, 16_000)[100:-100]).max() < 2e-3


def test_log_mel_peaks_in_the_band_of_the_pitch():
    centres = 700 * (10 ** (np.linspace(0, 2840.02, spectrum.BANDS + 2)[1:-1] / 2595) - 1)
    for band in (5, 20, 38):
        assert spectrum.log_mel(files.tone(centres[band], 0.1)).mean(0).argmax() == band


def test_class_folders_with_and_without_splits(tmp_path):
    for split in ("train", "val", "test"):
        files.coloured(tmp_path / split, 2)
    for litter in ("README.md", "classes.txt", "train/.DS_Store", "train/red/._000.png", "train/red/x.heic"):
        (tmp_path / litter).write_text("not an image")
    corpus = lp.read(tmp_path)
    assert corpus.per_text("split") == ["train"] * 4 + ["dev"] * 4 + ["test"] * 4
    assert corpus.per_text("label") == ["blue", "blue", "red", "red"] * 3
    assert [warning for warning in corpus.warnings if "red/x.heic" in warning]
    assert (
        lp.read(tmp_path / "train", test=tmp_path / "val").per_text("split") == ["train"] * 4 + ["test"] * 4
    )


def test_a_train_among_vehicles_is_a_class(tmp_path):
    for number, name in enumerate(["car", "ship", "train"]):
        files.save_image(files.noise(number), tmp_path / name / "deeper" / "a.JPG")
    (tmp_path / "car" / "loop").symlink_to(tmp_path / "car")
    assert lp.read(tmp_path).per_text("label") == ["car", "ship", "train"]


def test_tables_name_files_from_their_own_folder(tmp_path, monkeypatch):
    for split in ("train", "test"):
        files.save_image(UPRIGHT, tmp_path / split / "in" / "a.png")
    files.write_table(
        tmp_path / "train" / "metadata.csv", [("file_name", "kind"), ("in\\a.png", "x"), ("", "y")]
    )
    (tmp_path / "test" / "metadata.jsonl").write_text(json.dumps({"file_name": "in/a.png", "kind": "z"}))
    corpus = lp.read(tmp_path)
    assert (corpus.per_text("kind"), corpus.dropped) == (["x", "z"], {"no file name": 1})
    assert [text.file.path for text in corpus.texts] == [
        str(tmp_path / s / "in/a.png") for s in ("train", "test")
    ]
    monkeypatch.chdir(tmp_path)
    assert (
        lp.read([{"file_name": "test/in/a.png"}, {"file_name": tmp_path / "test/in/a.png"}]).medium == "image"
    )


def test_texts_stay_texts(tmp_path):
    rows = [("file_name", "text"), ("a.wav", "A dog barks."), ("b.wav", "It rains.")]
    table = files.write_table(tmp_path / "transcripts.csv", rows)
    files.save_image(UPRIGHT, tmp_path / "figures" / "plot.png")
    assert lp.read(tmp_path).medium is None
    for name in ("a.wav", "b.wav"):
        files.save_sound(files.tone(440, 0.1), tmp_path / name)
    assert lp.read(table).per_text("text") == ["A dog barks.", "It rains."]


@pytest.mark.parametrize(
    "column, cells, medium",
    [
        ("caption", ["A dog barks at it.", "It rains all day.", "Why not go home?", "We sing a song."], None),
        ("word", ["dog", "cat", "dog", "cat"], None),
        ("breed", ["golden retriever", "border collie"] * 2, "image"),
        ("text", [""] * 4, "image"),
    ],
)
def test_a_table_of_files_is_text_only_if_it_has_some(tmp_path, column, cells, medium):
    names = [files.save_image(files.noise(seed), tmp_path / f"{seed}.png").name for seed in range(4)]
    table = files.write_table(
        tmp_path / "table.csv", [("file_name", column), *zip(names, cells, strict=True)]
    )
    corpus = lp.read(table)
    assert corpus.medium == medium
    assert [text.text for text in corpus.texts] == (names if medium else cells)


def test_copies_stay_on_one_side_whatever_their_name_or_format(tmp_path):
    for path in sorted(files.coloured(tmp_path, 20).glob("*/*.png")):
        Image.open(path).save(path.with_name(f"copy of {path.stem}.bmp"))
    targets = targets_of(lp.read(tmp_path))
    originals = np.array([name.replace("copy of ", "")[:-4] for name in targets.ids])
    for fold in [*make_folds(targets, None, 0), *make_folds(targets, 4, 0)]:
        assert sum(len(set(originals[rows])) for rows in (fold.train, fold.dev, fold.test)) == 40
    assert "identical images on one side" in targets.split_text


def test_copies_across_the_datas_own_split_are_reported(tmp_path):
    files.coloured(tmp_path / "train", 10)
    shutil.copy(
        tmp_path / "train/red/000.png", files.coloured(tmp_path / "test", 3, seed=1) / "red/again.png"
    )
    (tmp_path / "dev").mkdir()
    files.coloured(tmp_path / "dev", 2, seed=2)
    warnings = targets_of(lp.read(tmp_path)).warnings
    assert "Some images are also in train: 1 in test." in " ".join(warnings)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.wav", "a.aiff", "a.flac"])
def test_a_file_that_is_cut_short_empty_or_something_else_is_named(name, tmp_path):
    path = tmp_path / name
    if name in ("a.png", "a.jpg"):
        files.save_image(files.noise(0, 60, 60), path)
    else:
        files.save_sound(np.random.default_rng(0).normal(0, 0.1, 20_000), path)
    whole = path.read_bytes()
    for content in (whole[: len(whole) * 2 // 3], b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        assert str(path) in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp3", {}),
        ("a.ogg", {}),
        ("a.opus", {"format": "OGG", "subtype": "OPUS"}),
        ("a.flac", {}),
        ("a.sph", {"format": "NIST"}),
        ("a.wav", {"format": "RF64"}),
        ("a.wav", {"format": "W64"}),
    ],
)
def test_a_clip_must_end_where_it_says(name, options, tmp_path):
    path = files.save_sound(np.random.default_rng(0).normal(0, 0.1, 64_000), tmp_path / name, **options)
    assert file_at(path).seconds == 4
    whole = path.read_bytes()
    for end in (len(whole) // 2, -10, max(whole.rfind(b"OggS"), 5000)):
        path.write_bytes(whole[:end])
        assert str(path) in refusal(path)


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_an_mp3_that_states_no_length_is_read_whole_or_refused(rate, tmp_path):
    path, noise = tmp_path / "a.mp3", np.random.default_rng(0).normal(0, 0.2, rate)

    def without_first_frame(*parts):
        whole = files.save_sound(np.concatenate(parts), path, rate).read_bytes()
        return b"ID3\3\0\0\0\0\1\0" + bytes(128) + whole[whole.index(whole[:2], 200) :]

    path.write_bytes(whole := without_first_frame(0 * noise, noise))
    assert file_at(path).seconds == pytest.approx(2, abs=0.1)
    path.write_bytes(whole[:-7])
    assert "cut short" in refusal(path)
    path.write_bytes(without_first_frame(noise, 0 * noise))  # from its first frame, it seems to be shorter
    assert "cut short" in refusal(path)


def test_samples_that_would_reach_the_model_distorted_are_refused(tmp_path):
    tone, path = files.tone(440, 0.1), tmp_path / "a.wav"
    assert "without being scaled" in refusal(files.save_sound(tone * 32_767, path, subtype="FLOAT"))
    assert "without being scaled" in refusal(
        files.save_sound(np.int32(tone * 32_767), path, subtype="PCM_32")
    )
    assert "cancel" in refusal(files.save_sound(np.stack([tone, -tone], axis=1), path))
    assert file_at(files.save_sound(0 * tone, path, subtype="PCM_32")).samples == 1600


def test_every_missing_file_is_named_before_the_model_is_looked_for(tmp_path):
    table = files.spoken(tmp_path, 1)
    for name in ("low_0_0", "high_5_0"):
        (tmp_path / "wav" / f"{name}.wav").unlink()
    with pytest.raises(lp.LayerprobeError, match=r"low_0_0\.wav is missing.*high_5_0\.wav"):
        lp.sweep(tmp_path / "no model", table, label="pitch", folds=1)


@pytest.mark.parametrize("side", [8001, 11_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side, tmp_path):
    path = files.save_image(UPRIGHT, tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert "the limit is 64,000,000 pixels" in refusal(path)


def test_other_limits(tmp_path):
    assert "50 times" in refusal(files.save_image(files.noise(0, 1, 51), tmp_path / "strip.png"))
    assert "limit is 60" in refusal(files.save_sound(np.zeros(60_100), tmp_path / "long.wav", 1000))
    assert "384,000 Hz" in refusal(files.save_sound(np.zeros(9), tmp_path / "fast.wav", 1_000_003))
    assert "no sound" in refusal(files.save_sound(np.zeros(0), tmp_path / "none.wav"))
    assert "not numbers" in refusal(files.save_sound(np.full(9, np.nan), tmp_path / "n.wav", subtype="FLOAT"))
    assert "mixes clips" in refusal(tmp_path)


def test_a_file_that_changes_after_it_was_read_is_refused(tmp_path):
    file = file_at(files.save_image(UPRIGHT, tmp_path / "a.png"))
    files.save_image(files.noise(1), tmp_path / "a.png")
    with pytest.raises(lp.LayerprobeError, match="has changed"):
        images.pixels(file)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = files.save_sound(files.tone(440, 0.1), tmp_path / "a.wav")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    monkeypatch.delitem(sys.modules, "layerprobe.media.sounds")
    assert "layerprobe[audio]" in refusal(path)
