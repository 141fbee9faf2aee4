"""The same clips in each layout and spelling give the same pairs; what is doubtful is refused by line or flag."""

import csv
import io
import json
import unicodedata

import pytest

from trainer.data.checks import encoding_warnings
from trainer.data.columns import CAPTION_COLUMNS, VIDEO_COLUMNS
from trainer.data.layouts import find_clips
from trainer.errors import UserError

PAIRS = [("cats/001.mp4", 'a café; "quiet", warm'), ("dogs/001.MP4", "a dog’s day"), ("né e.png", "a still")]
FILES, CAPTIONS = ("\n".join(column) + "\n" for column in zip(*PAIRS))


def table(header=("file_name", "text"), delimiter=",", rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


RECORDS = [{"Video Path": name, "caption": caption, "fps": 8} for name, caption in PAIRS]
LAYOUTS = {
    "lists": {"videos.txt": FILES, "prompts.txt": CAPTIONS},
    "titled lists": {"Videos.TXT": "video\n" + FILES.replace("/", "\\"), "caption.txt": "caption\n" + CAPTIONS},
    "beside": {name[:-4] + ".txt": caption + "\n" for name, caption in PAIRS},
    "beside, whole name": {name + ".TXT": caption.replace(" ", "\n", 1) for name, caption in PAIRS},
    "csv": {"metadata.csv": table()},
    "semicolons": {"metadata.csv": "sep=;\nMy clips, 2024\n\n" + table((" File Name", "PROMPT "), ";") + ";\n"},
    "tabs": {"metadata.csv": table(("video", "caption"), "\t", [*PAIRS, ("._x.mp4", "litter")])},
    "quoted twice": {"metadata.csv": table(rows=[(f'"{name}"', f'"{caption}"') for name, caption in PAIRS])},
    "jsonl": {"metadata.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)},
    "json": {"metadata.json": json.dumps(RECORDS[::-1], indent=1)},
    "two that agree": {"videos.txt": FILES, "prompt.txt": CAPTIONS, "metadata.csv": table()},
}


@pytest.fixture
def dataset(tmp_path):
    def write(files, encoding="utf-8", newline="\n"):
        for name in [*dict(PAIRS), "cats/._001.mp4", "Thumbs.db", "__MACOSX/a.mp4", ".cache/b.mp4"]:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        return tmp_path

    return write


def pairs(*args, **options):
    found = find_clips(*args, **options)
    assert all(clip.path.is_file() and not clip.fault for clip in found)
    return [(clip.name, clip.caption) for clip in found]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_spellings(layout, dataset):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"):
        for newline, tail in (("\n", ""), ("\r\n", "\n \n"), ("\r", "")):
            files = {name: text + tail for name, text in LAYOUTS[layout].items()}
            assert pairs(dataset(files, encoding, newline)) == PAIRS, (encoding, newline)


def test_every_usual_column_and_any_named_one(dataset):
    for header in zip(VIDEO_COLUMNS, CAPTION_COLUMNS * 2):
        assert pairs(dataset({"metadata.csv": table(header)})) == PAIRS
    root = dataset({"mine.tsv": table(("Clip", "Long Text"), "\t")})
    assert pairs(root, dataset_file=root / "mine.tsv", video_column="clip", caption_column="long_text") == PAIRS


def test_any_script_and_either_form_of_an_accent(dataset):
    captions = "猫が\u2028走る\n\x1b[32mкошка\x0cбежит\x1b[0m\n🐈 قطة\n"
    for encoding in ("utf-8", "utf-16"):
        found = pairs(dataset({"videos.txt": unicodedata.normalize("NFD", FILES), "prompts.txt": captions}, encoding))
        assert found == list(zip(dict(PAIRS), ["猫が 走る", "кошка бежит", "🐈 قطة"]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"videos.txt": FILES, "prompts.txt": CAPTIONS + "extra\n"}, "line 4 of prompts.txt .'extra'"),
        ({"videos.txt": FILES, "prompts.txt": "one\n"}, "line 2 of videos.txt"),
        ({"videos.txt": "\n" + FILES, "prompts.txt": CAPTIONS + "extra"}, "line 1 is blank"),
        ({"videos.txt": FILES, "prompts.txt": CAPTIONS, "images.txt": "a.png"}, "images.txt has 1"),
        ({"videos.txt": FILES, "prompts.txt": CAPTIONS, "captions.txt": CAPTIONS}, "--caption_column"),
        ({"videos.txt": FILES, "prompts.txt": "a\nb\nc", "metadata.csv": table()}, "--dataset_file metadata.csv"),
        ({"metadata.csv": table(), "cats/001.txt": "other"}, "--dataset_layout beside"),
        ({"metadata.csv": "video,text,prompt\na.mp4,b,c"}, "text and prompt.*--caption_column"),
        ({"metadata.csv": "video,words\na.mp4,b"}, "only video, words.*--caption_column"),
        ({"metadata.csv": "clip,text\na.mp4,b"}, "--video_column"),
        ({"metadata.csv": "video,text\na.mp4,b\nc.mp4,d, e"}, "line 3: 3 cells"),
        ({"metadata.csv": 'video,text\na.mp4,"b\nc.mp4,d'}, "line 2.*quotes"),
        ({"metadata.jsonl": '{"video": "a", "text": "b"}\n{"video": '}, "line 2: not JSON"),
        ({"metadata.json": "[" * 100_000}, "nested too deeply"),
    ],
)
def test_doubtful_listings_are_refused(files, message, dataset):
    with pytest.raises(UserError, match=message):
        find_clips(dataset(files))


@pytest.mark.parametrize(("caption", "encoding"), [("一只猫在草地上奔跑", "gbk"), ("кошка бежит", "cp1251")])
def test_other_code_pages_are_named_and_read_with_their_flag(caption, encoding, dataset):
    root = dataset({"videos.txt": "cats/001.mp4", "prompts.txt": caption}, encoding)
    ((file, warning),) = encoding_warnings(find_clips(root))
    assert file.endswith("prompts.txt") and "--caption_encoding" in warning
    assert find_clips(root, encoding=encoding)[0].caption == caption


def test_a_stray_zero_is_refused(dataset):
    with pytest.raises(UserError, match="save it as UTF-8"):
        find_clips(dataset({"videos.txt": "cats/001.mp4", "prompts.txt": "a cat sitting.\0\n"}))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_read_once_it_is_named(encoding, dataset):
    root = dataset(LAYOUTS["lists"], encoding)
    with pytest.raises(UserError, match="--caption_encoding"):
        find_clips(root)
    assert pairs(root, encoding=encoding) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("caption", ["© 2020", "a\u200bb", "½ × ¼ ±°", "→←↑", "é" * 50])
def test_unicode_is_read_as_it_is_however_odd_it_looks(caption, encoding, dataset):
    root = dataset({"videos.txt": "cats/001.mp4", "prompts.txt": caption}, encoding)
    assert pairs(root) == [("cats/001.mp4", caption)]


def test_captions_that_are_absent_or_too_long_and_urls(dataset):
    root = dataset({"videos.txt": FILES + "http://127.0.0.1/a.mp4", "prompts.txt": f"a\n\n{'x' * 30_000}\nd"})
    faults = " ".join(clip.fault or "-" for clip in find_clips(root))
    assert faults.startswith("- has no caption") and "is a URL" in faults and "limit is 20,000" in faults
    assert [clip.caption for clip in find_clips(root, id_token="ZX")][:2] == ["ZX a", "ZX"]
