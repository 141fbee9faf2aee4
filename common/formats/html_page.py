"""The frame of both HTML reports: one file with no scripts, which fetches nothing."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from ..checkpointing import atomic_file

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --soft: #888; --line: #2b7bd6; --second: #e08a1e }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; padding: 0 1rem; max-width: 76rem }
h2 { margin-top: 2rem } h3 { font-size: 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse } td { overflow-wrap: break-word; max-width: 28rem }
th, td { text-align: left; vertical-align: top; padding: .35rem .9rem .35rem 0; border-bottom: 1px solid var(--faint) }
td img { display: block; width: 28rem; height: 72px; object-fit: contain; object-position: left }
figure { margin: 0 } figcaption, .soft { color: var(--soft) } .flag { color: #d9480f; font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(22rem, 1fr)); gap: 1.5rem }
.strip { display: flex; gap: .6rem; overflow-x: auto } video { width: 17rem; display: block }
svg text { fill: var(--soft); font-size: 11px } svg line { stroke: var(--faint) }
svg polyline { fill: none; stroke-width: 1.8; stroke-linecap: round; stroke-linejoin: round }
"""


def write_page(path: Path, title: str, body: Iterable[str]) -> None:
    """`body` is HTML: whatever in it came from a user must have gone through `escape`."""
    with atomic_file(path, sync=False) as partial, open(partial, "w", encoding="utf-8", errors="replace") as file:
        file.write(
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>\n"
        )
        file.writelines(body)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield "<table><tr>" + "".join(f"<th>{name}</th>" for name in header) + "</tr>\n"
    for row in rows:
        yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>\n"
    yield "</table>\n"
