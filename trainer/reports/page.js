// What both HTML reports do in a browser. `kept` is the reader's place, which outlives a reload.
const kept = {};
try { Object.assign(kept, JSON.parse(sessionStorage.getItem(location.pathname))); } catch {}  // it may be forbidden
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

function playSamples(strip) {  // a row of samples plays in step
  const heading = strip.previousElementSibling, videos = all("video", strip);
  const state = kept[`samples of ${heading.textContent}`] ??= {isPaused: false, time: 0, left: null};
  const button = make("button"), show = () => button.textContent = state.isPaused ? "Play" : "Pause";
  for (const video of videos) Object.assign(video, {loop: false, controls: false, currentTime: state.time});
  strip.onclick = button.onclick = () => {
    state.isPaused = !state.isPaused;
    const time = Math.max(0, ...videos.map(video => video.currentTime));
    state.time = state.isPaused ? time : 0;
    for (const video of videos) { video.currentTime = time; state.isPaused ? video.pause() : video.play(); }
    show();
  };
  setInterval(() => {
    const playable = videos.filter(video => !video.error);
    if (state.isPaused || !playable.every(video => video.readyState >= 2 && (video.paused || video.ended))) return;
    for (const video of playable) { video.currentTime = 0; video.play(); }
  }, 100);
  strip.tabIndex = 0;
  strip.scrollLeft = state.left ?? strip.scrollWidth;  // the newest is in view, unless the reader has gone back
  strip.onscroll = () => {
    state.left = strip.scrollLeft + strip.clientWidth < strip.scrollWidth - 20 ? strip.scrollLeft : null;
  };
  show();
  heading.after(button);
}

function stepThroughChart(chart) {  // the arrow keys do what pointing does
  const places = all(".hover", chart), readout = make("span", {className: "unseen", ariaLive: "polite"});
  let index = places.length - 1;
  const show = () => {
    places.forEach((place, own) => place.classList.toggle("chosen", own === index && chart.matches(":focus-visible")));
    readout.textContent = places[index]?.textContent;
  };
  chart.onkeydown = event => {
    const move = {ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity}[event.key];
    if (!move) return;
    event.preventDefault();
    index = Math.max(0, Math.min(places.length - 1, index + move));
    show();
  };
  chart.onfocus = chart.onblur = show;
  chart.tabIndex = 0;
  chart.ariaLabel = chart.parentElement.firstChild.textContent;
  chart.after(readout);
}

function framesOf(strip, clip) {  // a strip is one picture, so each frame shows its own part of that
  const ratio = Number(clip.dataset.ratio), row = make("div", {className: "frames"});
  const isStill = strip.naturalWidth < 1.5 * ratio * strip.naturalHeight;
  const numbers = clip.dataset.frames.split(" ").slice(0, isStill ? 1 : undefined);
  numbers.forEach((number, place) => {
    const image = make("img", {src: strip.src, alt: strip.alt}), figure = make("figure");
    image.style = `aspect-ratio: ${ratio}; object-position: ${100 * place / Math.max(1, numbers.length - 1)}% 0`;
    figure.append(image, make("figcaption", {textContent: `${strip.alt}: ${number}`}));
    row.append(figure);
  });
  return row;
}

function enlargeOnClick(clip) {
  Object.assign(clip, {tabIndex: 0, role: "button"});
  clip.onkeydown = event => { if (["Enter", " "].includes(event.key)) { event.preventDefault(); clip.click(); } };
  clip.onclick = () => {
    const dialog = make("dialog", {onclose: () => dialog.remove()});
    const title = make("p", {textContent: clip.parentElement.textContent.slice(clip.textContent.length)});
    dialog.append(make("button", {textContent: "Close", onclick: () => dialog.close()}), title);
    dialog.append(make("p", {innerHTML: clip.closest("tr").cells[1].innerHTML}));
    dialog.append(...all("img", clip).map(strip => framesOf(strip, clip)));
    dialog.append(make("p", {textContent: clip.closest("tr").cells[2].textContent}));
    document.body.append(dialog);
    dialog.showModal();
  };
}

function sortAndFilter(table, number) {  // a long table shows in parts
  const rows = [...table.tBodies[0].rows], headers = [...table.tHead.rows[0].cells];
  const state = kept[`table ${number}`] ??= {words: "", problem: "", column: null, sign: 1, limit: 100};
  const kindOf = problem => problem.replace(/^\d+ | (at|from) (frame )?\d.*/, "");
  const linesOf = row => [...row.querySelector(".flag")?.childNodes ?? []].map(node => node.textContent);
  const problems = new Map(rows.map(row => [row, linesOf(row).filter(Boolean).map(kindOf)]));
  const kinds = [...new Set([...problems.values()].flat())].sort();
  const search = make("input", {placeholder: "Search", ariaLabel: "Search", value: state.words});
  const filter = make("select", {ariaLabel: "Problem"}), more = make("button");
  filter.append(new Option("All clips", ""), ...kinds.map(kind => new Option(kind)));
  filter.value = state.problem = kinds.includes(state.problem) ? state.problem : "";
  const order = new Intl.Collator("en", {numeric: true});
  const show = () => {
    const found = rows.filter(row => row.textContent.toLowerCase().includes(state.words.toLowerCase())
      && (!state.problem || problems.get(row).includes(state.problem)));
    const keys = new Map(found.map(row => [row, row.cells[state.column]?.textContent ?? ""]));
    found.sort((a, b) => !keys.get(a) - !keys.get(b) || state.sign * order.compare(keys.get(a), keys.get(b)));  // empty last
    table.tBodies[0].replaceChildren(...found.slice(0, state.limit));
    headers.forEach((header, column) => {
      header.ariaSort = column !== state.column ? null : state.sign > 0 ? "ascending" : "descending";
      for (const {cells} of table.tBodies[0].rows) {  // on a narrow screen, a number is not under its heading
        if (column && /^\d/.test(cells[column].textContent)) cells[column].dataset.label = header.textContent;
      }
    });
    more.textContent = `Show more (${found.length - state.limit} left)`;
    more.hidden = found.length <= state.limit;
  };
  headers.forEach((header, column) => {
    header.replaceChildren(make("button", {textContent: header.textContent}));
    header.onclick = () => { state.sign = state.column === column ? -state.sign : 1; state.column = column; show(); };
  });
  search.oninput = () => { state.words = search.value; show(); };
  filter.onchange = () => { state.problem = filter.value; show(); };
  more.onclick = () => { state.limit += 300; show(); };
  if (rows.length > 20) table.parentElement.before(search);
  if (kinds.length) table.parentElement.before(filter);
  table.parentElement.after(more);
  show();
  table.hidden = false;
}

all(".strip").forEach(playSamples);
all("svg").forEach(stepThroughChart);
all(".clip").forEach(enlargeOnClick);
all("table").forEach(sortAndFilter);
for (const details of all("details")) {
  details.open = kept[details.id] ?? false;
  details.ontoggle = () => kept[details.id] = details.open;
}

const controls = () => all("button, input, select, summary, [tabindex]");
history.scrollRestoration = "manual";
controls()[kept.focus]?.focus({preventScroll: true});
scrollTo(0, kept.top ?? 0);
addEventListener("pagehide", () => {
  Object.assign(kept, {top: scrollY, focus: controls().indexOf(document.activeElement)});
  try { sessionStorage.setItem(location.pathname, JSON.stringify(kept)); } catch {}
});

const stale = document.getElementById("stale");
if (stale && Date.now() > 1000 * stale.dataset.after) {  // so its time to go is no longer true
  stale.hidden = false;
  document.getElementById("state").lastChild.textContent = " ";
}
if (document.querySelector("meta[name=reloads]")) setTimeout(() => location.reload(), 30000);
