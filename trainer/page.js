// Plays the samples and sorts the tables of both HTML reports.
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
    const playable = videos.filter(video => !video.error);
    if (isPaused || !playable.every(video => video.readyState >= 2 && (video.paused || video.ended))) return;
    for (const video of playable) { video.currentTime = 0; video.play(); }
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
