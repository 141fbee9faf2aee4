"""prepare.py's own record of a folder: each file's content and windows, and every caption that it has written.

It is a log of JSON lines that only grows. A line's kind is told by one of its keys:

    name        sets fields of that file's entry, or the whole entry if it has `bytes`. `forgotten` drops the entry
    caption_of  holds a caption
    written     names captions that have reached the table
    source_of   holds the `text` that a file's rows took from the user's own captions
    model       names the model that the folder is prepared for
    encoding    names the code page of the folder's text files
"""

import hashlib
import json
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from trainer.data.frames import SHORTEST
from trainer.data.prepared import RECORD, Entry, read_entries, record_lines
from trainer.errors import UserError
from trainer.files.run_files import exclusive
from trainer.model.cogvideox import Shape

TABLE = "metadata.csv"
COPY_OF = "a copy of "  # how the record names a window that another file has too


class Rules(NamedTuple):
    """What decides a file's windows, beside their greatest length."""

    keep_whole: bool = False
    shortest: float = SHORTEST  # seconds
    takes_stills: bool = True

    @property
    def stored(self) -> list[object] | None:
        """The rules as an entry holds them: None for the defaults."""
        return None if self == Rules() else list(self)

    @classmethod
    def of_entry(cls, entry: Entry) -> "Rules":
        """Return the rules by which an entry's file was cut."""
        stored = entry.get("rules") or ()
        return cls(*stored)


class Target(NamedTuple):
    """What the model will take of a window."""

    shape: Shape = Shape(49, 480, 720)
    fps: float = 8
    is_cropped: bool = True  # to its proportions, which --auto_buckets makes needless

    @property
    def seconds(self) -> float:
        return self.shape.frames / self.fps


def claim_folder(root: Path) -> AbstractContextManager[None]:
    """Lock the folder against a second run. One run may take the lock again."""
    if not root.is_dir():
        raise UserError(f"there is no data folder {root}")
    refusal = f"another prepare.py is working on {root}: wait for it, or stop it"
    return exclusive(root / ".prepared.lock", refusal, is_reentrant=True)


def prepared_model(root: Path) -> str | None:
    """Name the model that the folder was last prepared for, if one was named."""
    models = [line["model"] for line in record_lines(root) if isinstance(line.get("model"), str)]
    if models:
        return models[-1]
    if any(not Rules.of_entry(entry).takes_stills for entry in read_entries(root).values()):
        raise UserError(
            f"{root} was prepared for an image-to-video model: name it with --pretrained_model_name_or_path"
        )
    return None


def remember_model(root: Path, model: str) -> None:
    """Record the model that the folder is prepared for. A local model is recorded by its absolute path."""
    if Path(model).expanduser().is_dir():
        model = os.path.abspath(os.path.expanduser(model))
    recorded = [line["model"] for line in record_lines(root) if "model" in line]
    if not recorded or recorded[-1] != model:
        add_to_record(root, [{"model": model}])


def read_captions(root: Path) -> dict[str, Entry]:
    """Read the captions by what they describe. Each has its `text`, who it is `by`, and whether it `is_written`."""
    captions: dict[str, Entry] = {}
    for line in record_lines(root):
        if "caption_of" in line:
            captions[line["caption_of"]] = line | {"is_written": False}
        for key in line.get("written", ()):
            if key in captions:
                captions[key]["is_written"] = True
    return captions


def add_to_record(root: Path, lines: list[dict[str, Any]]) -> None:
    """Append lines to the record. Each begins with its newline, in case a kill has cut off the line before it."""
    if lines:
        with open(root / RECORD, "a", encoding="utf-8") as file:
            file.writelines(f"\n{json.dumps(line)}" for line in lines)


def identify(path: Path, known: Entry) -> Entry:
    """Return the fields that tell a file's content. The file is hashed only if it has been touched since `known`."""
    status = path.stat()
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    if known.get("stamp") == stamp:
        digest = known["digest"]
    else:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"digest": digest, "stamp": stamp, "bytes": status.st_size}
