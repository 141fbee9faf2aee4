"""The frame of both HTML reports. They fetch nothing, and their one script holds no text of a user's."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from ..checkpointing import atomic_file

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --soft: #888 }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; padding: 0 1rem; max-width: 90rem }
h2 { margin-top: 2rem } h3 { font-size: 1rem } h3, code { overflow-wrap: anywhere }
table { border-collapse: collapse } td { overflow-wrap: break-word; max-width: 28rem }
th, td { text-align: left; vertical-align: top; padding: .35rem .9rem .35rem 0; border-bottom: 1px solid var(--faint) }
th { cursor: pointer } th[aria-sort=ascending]::after { content: " ▲" }
th[aria-sort=descending]::after { content: " ▼" }
td img { display: block; width: 28rem; height: 72px; object-fit: contain; object-position: left }
figure { margin: 0 } figcaption, .soft { color: var(--soft) } .flag { color: #d9480f; font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(22rem, 1fr)); gap: 1.5rem }
.strip { display: flex; gap: .6rem; overflow-x: auto } video { width: 17rem; display: block; cursor: pointer }
.hover { opacity: 0 } .hover:hover { opacity: 1 } .hover text { fill: CanvasText; pointer-events: none }
progress { width: 100% } input, button { font: inherit; margin: .5rem .5rem .5rem 0 }
"""

_SCRIPT = """
for (const strip of document.querySelectorAll(".strip")) {  // a row of samples plays in step, and a click pauses it
  const videos = [...strip.querySelectorAll("video")];
  let isPaused = false;
  for (const video of videos) video.loop = video.controls = false;
  strip.onclick = () => {
    isPaused = !isPaused;
    const time = Math.max(...videos.map(video => video.currentTime));
    for (const video of videos) { video.currentTime = time; isPaused ? video.pause() : video.play(); }
  };
  setInterval(() => {
    const sound = videos.filter(video => !video.error);
    if (isPaused || !sound.every(video => video.readyState >= 2 && (video.paused || video.ended))) return;
    for (const video of sound) { video.currentTime = 0; video.play(); }
  }, 100);
}
for (const table of document.querySelectorAll("table")) {  // a click on a header sorts; a long table shows in parts
  const rows = [...table.tBodies[0].rows], search = document.createElement("input");
  const more = document.createElement("button");
  let limit = 100;
  const show = () => {
    const words = search.value.toLowerCase();
    const found = rows.filter(row => row.textContent.toLowerCase().includes(words));
    table.tBodies[0].replaceChildren(...found.slice(0, limit));
    more.textContent = `Show more (${found.length - limit} left)`;
    more.hidden = found.length <= limit;
  };
  const order = new Intl.Collator("en", {numeric: true});
  for (const header of table.tHead.rows[0].cells) header.onclick = () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const keys = new Map(rows.map(row => [row, row.cells[header.cellIndex].textContent]));
    rows.sort((a, b) => sign * order.compare(keys.get(a), keys.get(b)));
    show();
  };
  search.placeholder = "Search";
  search.oninput = show;
  more.onclick = () => { limit += 300; show(); };
  if (rows.length > 20) table.before(search);
  table.after(more);
  show();
  table.hidden = false;
}
"""


def write_page(path: Path, title: str, body: Iterable[str], reloads: bool = False) -> None:
    """`body` is HTML: whatever in it came from a user must have gone through `escape`."""
    with atomic_file(path, sync=False) as partial, open(partial, "w", encoding="utf-8", errors="replace") as file:
        file.write('<!doctype html><html lang="en"><meta charset="utf-8">')
        file.write('<meta name="viewport" content="width=device-width">')
        if reloads:
            file.write('<meta http-equiv="refresh" content="30">')
        file.write(f"<title>{escape(title)}</title><style>{_STYLE}</style>")
        file.write(f"<noscript><style>table {{ display: table }}</style></noscript><h1>{escape(title)}</h1>\n")
        file.writelines(body)
        file.write(f'<script type="module">{_SCRIPT}</script>')


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """It is hidden until the script has shortened it, since laying out 10,000 rows would take a browser seconds."""
    yield "<table hidden><thead><tr>" + "".join(f"<th>{name}</th>" for name in header) + "</tr></thead><tbody>\n"
    for row in rows:
        yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>\n"
    yield "</tbody></table>\n"
