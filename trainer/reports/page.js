// What both HTML reports do in a browser.

const kept = {};  // the reader's place, which outlives a reload
try {
  Object.assign(kept, JSON.parse(sessionStorage.getItem(location.pathname)));
} catch {}  // the browser may forbid storage

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// Play a row of samples in step, with one button that pauses all of them.
function playSamples(strip) {
  const heading = strip.previousElementSibling;
  const videos = all("video", strip);
  const state = kept[`samples of ${heading.textContent}`] ??= {isPaused: false, time: 0, left: null};
  const button = make("button");

  function labelButton() {
    button.textContent = state.isPaused ? "Play" : "Pause";
  }

  function togglePause() {
    state.isPaused = !state.isPaused;
    const time = Math.max(0, ...videos.map(video => video.currentTime));
    state.time = state.isPaused ? time : 0;
    for (const video of videos) {
      video.currentTime = time;
      if (state.isPaused) video.pause();
      else video.play();
    }
    labelButton();
  }

  function restartTogether() {
    const playable = videos.filter(video => !video.error);
    const isWaiting = video => video.readyState >= 2 && (video.paused || video.ended);  // 2: it has a frame to show
    if (state.isPaused || !playable.every(isWaiting)) return;
    for (const video of playable) {
      video.currentTime = 0;
      video.play();
    }
  }

  for (const video of videos) Object.assign(video, {loop: false, controls: false, currentTime: state.time});
  strip.onclick = button.onclick = togglePause;
  setInterval(restartTogether, 100);
  strip.tabIndex = 0;
  strip.scrollLeft = state.left ?? strip.scrollWidth;  // the newest is in view, unless the reader has gone back
  strip.onscroll = () => {
    const hasGoneBack = strip.scrollLeft + strip.clientWidth < strip.scrollWidth - 20;
    state.left = hasGoneBack ? strip.scrollLeft : null;
  };
  labelButton();
  heading.after(button);
}

const stepOf = place => Number(place.dataset.x);
const markerOf = place => place.children[1];

// Return a chart's place for a step that the reader chose before a reload, or nothing if the chart lacks that step.
// A long curve is thinned anew as it grows. If that has dropped the step, it is put back between its neighbours.
function placeAgain(chart, {step, values}) {
  const places = all(".hover", chart);
  const nextIndex = places.findIndex(place => stepOf(place) >= step);
  const next = places[nextIndex];
  if (next && stepOf(next) === step) return next;
  if (nextIndex < 1) return undefined;

  const previous = places[nextIndex - 1];
  const markerX = place => markerOf(place).getPointAtLength(0).x;
  const share = (step - stepOf(previous)) / (stepOf(next) - stepOf(previous));
  const place = previous.cloneNode(true);
  place.dataset.x = step;
  place.style.pointerEvents = "none";
  place.querySelector("text").innerHTML = values;
  markerOf(place).setAttribute("transform", `translate(${share * (markerX(next) - markerX(previous))})`);
  previous.after(place);
  return place;
}

// Show a chart's values where the reader points. A click or a key chooses a step, which stays through reloads.
function stepThroughChart(chart) {
  const moves = {ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity};
  const title = chart.parentElement.firstChild.textContent;
  const name = `chart ${chart.closest("[id]")?.id ?? ""} ${title}`;
  let chosen = kept[name] && placeAgain(chart, kept[name]);
  let pointedAt;
  const places = all(".hover", chart);
  const readout = make("span", {className: "unseen", ariaLive: "polite"});  // for screen readers

  function show() {
    const atFirst = chart.matches(":focus") ? places.at(-1) : undefined;
    const shown = pointedAt ?? chosen ?? atFirst;
    for (const place of places) place.classList.toggle("shown", place === shown);
    readout.textContent = (chosen ?? atFirst)?.textContent ?? "";
  }

  function choose(place) {
    chosen = place;
    pointedAt = undefined;  // or a mouse that rests on the chart would hide what the keys do
    kept[name] = {step: stepOf(place), values: place.querySelector("text").innerHTML};
    show();
  }

  chart.onkeydown = event => {
    const move = moves[event.key];
    if (!move) return;
    event.preventDefault();
    const index = places.indexOf(pointedAt ?? chosen ?? places.at(-1)) + move;
    choose(places[Math.max(0, Math.min(places.length - 1, index))]);
  };
  chart.onclick = event => {
    const place = event.target.closest(".hover");
    if (place) choose(place);
  };
  chart.onpointermove = event => {
    pointedAt = event.target.closest(".hover") ?? undefined;
    show();
  };
  chart.onpointerleave = () => {
    pointedAt = undefined;
    show();
  };
  chart.onfocus = chart.onblur = show;
  chart.tabIndex = 0;
  chart.ariaLabel = title;
  chart.after(readout);
  show();
}

// Return a row of a strip's frames. A strip is one picture, so each frame shows its own part of that picture.
function framesOf(strip, clip) {
  const ratio = Number(clip.dataset.ratio);
  const isStill = strip.naturalWidth < 1.5 * ratio * strip.naturalHeight;
  let numbers = clip.dataset.frames.split(" ");
  if (isStill) numbers = numbers.slice(0, 1);

  const row = make("div", {className: "frames"});
  numbers.forEach((number, index) => {
    const percent = 100 * index / Math.max(1, numbers.length - 1);
    const image = make("img", {src: strip.src, alt: strip.alt});
    image.style = `aspect-ratio: ${ratio}; object-position: ${percent}% 0`;
    const figure = make("figure");
    const caption = strip.alt === "frames" ? `frame ${number}` : `${strip.alt}, frame ${number}`;
    figure.append(image, make("figcaption", {textContent: caption}));
    row.append(figure);
  });
  return row;
}

// Make a click on a clip open a dialog with its problems, its frames and its caption.
function enlargeOnClick(clip) {
  Object.assign(clip, {tabIndex: 0, role: "button"});
  clip.onkeydown = event => {
    if (!["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    clip.click();
  };
  clip.onclick = () => {
    const [, problems, caption] = clip.closest("tr").cells;
    const title = clip.parentElement.textContent.slice(clip.textContent.length);  // the cell's text after the strips
    const [whichFrames, ...flawFrames] = clip.querySelector("template").content.cloneNode(true).children;
    const dialog = make("dialog", {onclose: () => dialog.remove()});
    dialog.append(
      make("button", {textContent: "Close", onclick: () => dialog.close()}),
      make("p", {textContent: title}),
      make("p", {innerHTML: problems.innerHTML}),
      whichFrames,
      ...all("img", clip).map(strip => framesOf(strip, clip)),
      ...flawFrames,
      make("p", {textContent: caption.textContent}),
    );
    document.body.append(dialog);
    dialog.showModal();
  };
}

// Return a row's problems without their counts and times, so that problems of one kind read the same.
function problemKinds(row) {
  const nodes = row.querySelector(".flag")?.childNodes ?? [];
  const lines = [...nodes].map(node => node.textContent).filter(Boolean);
  return lines.map(line => line.replace(/^\d+ (.*?)s?$/, "$1s").replace(/ (at|from) (frame )?\d.*/, ""));
}

// Sort rows in place by a column, up if `sign` is 1 and down if it is -1. Empty cells go last.
function sortRows(rows, column, sign) {
  const collator = new Intl.Collator("en", {numeric: true});
  const keys = new Map(rows.map(row => [row, row.cells[column]?.textContent ?? ""]));
  rows.sort((a, b) => {
    const emptyLast = !keys.get(a) - !keys.get(b);
    return emptyLast || sign * collator.compare(keys.get(a), keys.get(b));
  });
}

// Give cells their column's heading as a label, since on a narrow screen a cell is not under its heading.
// A number always needs one, and in a comparison every value does.
function labelCells(rows, headers, isComparison) {
  for (const {cells} of rows) {
    for (let column = 1; column < headers.length; column++) {
      const isNumber = /^\d/.test(cells[column].textContent);
      if (isNumber || isComparison) cells[column].dataset.label = headers[column].textContent;
    }
  }
}

// Let the reader sort, search and filter a table. A long table shows in parts.
function sortAndFilter(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headers = [...table.tHead.rows[0].cells];
  const name = `table ${table.closest("[id]")?.id ?? ""} ${headers[0].textContent}`;
  const state = kept[name] ??= {words: "", problem: "", column: null, sign: 1, limit: 100};
  const problems = new Map(rows.map(row => [row, problemKinds(row)]));
  const kinds = [...new Set([...problems.values()].flat())].sort();
  if (!kinds.includes(state.problem)) state.problem = "";

  const search = make("input", {placeholder: "Search", ariaLabel: "Search", value: state.words});
  const filter = make("select", {ariaLabel: "Problem"});
  filter.append(new Option("All clips", ""), ...kinds.map(kind => new Option(kind)));
  filter.value = state.problem;
  const more = make("button");

  function matches(row) {
    const hasWords = row.textContent.toLowerCase().includes(state.words.toLowerCase());
    const hasProblem = !state.problem || problems.get(row).includes(state.problem);
    return hasWords && hasProblem;
  }

  function show() {
    const matching = rows.filter(matches);
    sortRows(matching, state.column, state.sign);
    body.replaceChildren(...matching.slice(0, state.limit));
    labelCells(body.rows, headers, table.matches(".comparison table"));
    const direction = state.sign > 0 ? "ascending" : "descending";
    headers.forEach((header, column) => {
      header.ariaSort = column === state.column ? direction : null;
    });
    more.textContent = `Show more (${matching.length - state.limit} left)`;
    more.hidden = matching.length <= state.limit;
  }

  headers.forEach((header, column) => {
    header.replaceChildren(make("button", {textContent: header.textContent}));
    header.onclick = () => {
      state.sign = state.column === column ? -state.sign : 1;
      state.column = column;
      show();
    };
  });
  search.oninput = () => {
    state.words = search.value;
    show();
  };
  filter.onchange = () => {
    state.problem = filter.value;
    show();
  };
  more.onclick = () => {
    state.limit += 300;
    show();
  };

  if (rows.length > 20) table.parentElement.before(search);
  if (kinds.length) table.parentElement.before(filter);
  table.parentElement.after(more);
  show();
  table.hidden = false;
}

// Return elements by names that still fit after a reload, even if the new page has more elements before them.
function byName(selector) {
  const named = new Map();
  for (const element of all(selector)) {
    const section = element.closest("[id]")?.id ?? "";
    let name = `${section} ${element.tagName} ${element.ariaLabel ?? element.textContent}`;
    while (named.has(name)) name += "+";
    named.set(name, element);
  }
  return named;
}

const controls = () => byName("button, input, select, summary, [tabindex]");
const landmarks = () => byName("h1, h2, h3, summary, figure > b");

// Return the reader's place: the heading that is nearest to the top of the window, and how far from there it is.
// A distance from the top of the page would not do, since the text above grows and shrinks as the run goes on.
function findPlace() {
  let place = null;
  for (const [name, landmark] of landmarks()) {
    if (landmark.closest("details:not([open]) > :not(summary)")) continue;  // it is folded away
    const {top} = landmark.getBoundingClientRect();
    if (!place || Math.abs(top) < Math.abs(place.top)) place = {name, top, scrollY};
  }
  return place;
}

function goBackTo(place) {
  const landmark = landmarks().get(place.name);
  if (landmark) scrollBy(0, landmark.getBoundingClientRect().top - place.top);
  else scrollTo(0, place.scrollY);
}

// If the page is overdue, say so in place of its time to go, which is no longer true.
function showIfStale() {
  const stale = document.getElementById("stale");
  if (!stale || Date.now() <= 1000 * stale.dataset.after) return;
  stale.hidden = false;
  document.getElementById("state").lastChild.remove();
}

showIfStale();
all(".strip").forEach(playSamples);
all("svg").forEach(stepThroughChart);
all(".clip").forEach(enlargeOnClick);
all("table").forEach(sortAndFilter);
for (const details of all("details")) {
  details.open = kept[details.id] ?? details.open;
  details.ontoggle = () => kept[details.id] = details.open;
}

// Only now does everything have its final height, so the reader's place comes last.
history.scrollRestoration = "manual";
controls().get(kept.focus)?.focus({preventScroll: true});
if (kept.place) goBackTo(kept.place);
addEventListener("pagehide", () => {
  kept.place = findPlace();
  kept.focus = [...controls()].find(([, control]) => control === document.activeElement)?.[0];
  try {
    sessionStorage.setItem(location.pathname, JSON.stringify(kept));
  } catch {}
});

if (document.querySelector("meta[name=reloads]")) setTimeout(() => location.reload(), 30000);
