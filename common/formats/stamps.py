"""Tell a text file that a run wrote from one that a person wrote or has edited since."""

import zlib

_STAMP = "cogtune replaces this file unless you edit it"


def stamped(text: str, comment: str) -> str:
    """`text` with a last line that holds its checksum. `comment` is that line's form, such as `# {}`."""
    return text + comment.format(f"{_STAMP} ({zlib.crc32(text.encode(errors='replace')):08x})") + "\n"


def has_stamp(text: str) -> bool:
    return _STAMP in text


def is_as_stamped(text: str, comment: str) -> bool:
    body = text.removesuffix("\n").rpartition("\n")[0] + "\n"
    return text == stamped(body, comment)
