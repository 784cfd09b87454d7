// The transcript browser. The address holds everything that it shows.
const [PAGE, CUT, STOPPED] = [12, "cut at the token cap", "stopped at a limit"];
const { runs, messages } = JSON.parse(byId("data").textContent);
const form = byId("filters");
const field = form.elements;
const filters = [...form.querySelectorAll("[name]")];
const replies = runs.flatMap((run) => run.replies.map((reply, row) => Object.assign(reply, { run, row })));
replies.forEach((reply, place) => (reply.place = place));
const FIRST = { sort: "rating", sign: -1 };
// `open` is the list's choice, and `shown` the turn of its conversation that is being read.
const state = { ...FIRST, found: [], start: 0, open: null, shown: null, pattern: null, ranked: null };

const isHigh = (reply) => reply.rating >= Number(form.dataset.threshold);
const ratingOf = (reply) =>
  reply.rating === null ? "–" : element("span", isHigh(reply) ? "rating high" : "rating", reply.rating);

function rankReadings() {
  if (state.ranked === field.feeling.value) return;
  state.ranked = field.feeling.value;
  const scales = new Map(runs.map((run) => [run.scale, []]));
  for (const reply of replies) {
    reply.reading = reply.readings[reply.run.feelings.indexOf(state.ranked)] ?? null;
    reply.percentile = null;
    if (reply.reading !== null) scales.get(reply.run.scale).push(reply);
  }
  // Ranked within its own run, the best of three low readings would count as high.
  for (const read of scales.values()) {
    read.sort((a, b) => a.reading - b.reading);
    // Ties share their middle rank: every first turn of a protocol reads the same.
    for (let start = 0, end = 0; start < read.length; start = end) {
      while (end < read.length && read[end].reading === read[start].reading) end++;
      for (const reply of read.slice(start, end)) reply.percentile = (50 * (start + end)) / read.length;
    }
  }
}

function within(value, range) {
  const [low, high] = range.split("-").map(Number);
  return !range || (value !== null && low <= value && value <= high);
}

// The first of the texts shown with a reply that the search matches. Tokens can spell a call otherwise.
function matchIn(reply) {
  const { run } = reply;
  reply.spelt ??= segmentsOf(reply).map((segment) => segment.pieces.join(""));
  const texts = [reply.text, reply.thought, reply.calls, reply.results, reply.quote, messages[reply.message], ...reply.spelt];
  texts.push(reply.id, reply.outcome, reply.answer, reply.cut && CUT, reply.stopped && STOPPED, run.label, run.judge);
  return texts.find((text) => text && text.search(state.pattern) >= 0);
}

function findReplies() {
  rankReadings();
  const { run, turn, rating, reading, answer } = Object.fromEntries(new FormData(form));
  state.pattern = searchPattern(field.search.value);
  state.found = replies.filter(
    (reply) =>
      (!run || reply.run.name === run || reply.run.label === run) && (!turn || reply.turn === Number(turn)) &&
      (!answer || reply.answer === answer) && within(reply.rating, rating) && within(reply.percentile, reading) &&
      (!state.pattern || matchIn(reply)),
  );
  const { sort, sign } = state;
  state.found.sort((a, b) => (a[sort] === null) - (b[sort] === null) || sign * ((a[sort] > b[sort]) - (a[sort] < b[sort])));
}

function readingCell(reply) {
  if (reply.reading === null) return element("td", "n read", "–");
  const bar = element("i", "");
  bar.style.width = `${reply.percentile}%`;
  const cell = element("td", "n read", signed(reply.reading), element("span", "meter", bar));
  cell.title = `Percentile ${Math.round(reply.percentile)} among the replies that were read alike`;
  return cell;
}

function listRow(reply, index) {
  const name = element("button", "", ...marked(reply.id, state.pattern));
  name.tabIndex = index === Math.max(placeOnPage(), 0) ? 0 : -1; // Tab passes the list in one step
  const match = state.pattern ? element("small", "match", ...snippet(matchIn(reply), state.pattern)) : "";
  const row = element(
    "tr", reply === state.open ? "open" : "",
    element("td", "", name, element("small", "", `turn ${reply.turn} · ${reply.run.brief}`), match),
    element("td", "n", ratingOf(reply)), readingCell(reply), element("td", "answer", reply.answer || "–"),
  );
  row.onclick = (event) => {
    choose(reply);
    if (event.detail) focusRow();
    else pane.focus({ preventScroll: true }); // it was a key, not a pointer
    pane.scrollIntoView({ block: "nearest" }); // on a phone it lies below the list
  };
  return row;
}

function focusRow() {
  const button = document.querySelector("#rows td [tabindex='0']");
  button?.focus({ preventScroll: true });
  button?.closest("tr").scrollIntoView({ block: "nearest" });
}

const onPage = () => state.found.slice(state.start, state.start + PAGE);
const placeOnPage = () => onPage().indexOf(state.open);

function showList() {
  const [start, total, shown] = [state.start, state.found.length, onPage()];
  document.querySelector("#list tbody").replaceChildren(...shown.map(listRow));
  byId("count").textContent = total ? `${start + 1}–${start + shown.length} of ${total.toLocaleString("en")}` : "No reply fits";
  byId("previous").disabled = !start;
  byId("next").disabled = start + PAGE >= total;
  for (const heading of document.querySelectorAll("#list th")) {
    heading.ariaSort = heading.dataset.sort !== state.sort ? null : state.sign > 0 ? "ascending" : "descending";
  }
}

function view() {
  const { shown, sort, sign, start } = state;
  const given = [...new FormData(form)].filter(([, value]) => value);
  const place = shown ? { in: shown.run.label, id: shown.id, at: shown.turn } : {};
  return `?${new URLSearchParams([...given, ...Object.entries({ sort, sign, start, ...place })])}`;
}

function showLink() {
  Object.assign(byId("link"), { href: `#transcripts${view()}`, textContent: "Copy link to this view" });
}

function remember() {
  showLink();
  history.replaceState(null, "", byId("link").href);
}

async function copyLink(event) {
  event.preventDefault();
  remember();
  try {
    await navigator.clipboard.writeText(location.href);
    byId("link").textContent = "Copied";
  } catch {
    byId("link").textContent = "Copy it from the address bar";
  }
}

function pageOf(reply) {
  const index = state.found.indexOf(reply);
  return index < 0 ? state.start : index - (index % PAGE);
}

function show(reply, start) {
  Object.assign(state, { open: reply ?? null, shown: reply ?? null, start });
  showList();
  showConversation();
}

function choose(reply, start = pageOf(reply)) {
  show(reply, start);
  if (!placeOnPage()) byId("rows").scrollTop = 0;
  remember();
}

function refresh() {
  findReplies();
  choose(state.found[0], 0);
}

// The same text stays, in other colours. If the readings choose or order the list, it starts again.
function recolour() {
  const [place, again] = [pane.scrollTop, state.sort === "reading" || field.reading.value];
  findReplies();
  choose(state.shown ?? state.found[0], again ? 0 : state.start);
  if (again) byId("rows").scrollTop = 0;
  scrollPane(place);
}

function search() {
  refresh();
  const marks = [...document.querySelectorAll("#rows tr:first-child .match, #conversation .open")].map((x) => x.querySelector("mark"));
  if (marks.some((mark) => mark?.getBoundingClientRect().bottom > innerHeight)) field.search.parentElement.scrollIntoView();
}

function restore() {
  const given = new URLSearchParams(viewInAddress());
  setFilters((name) => given.get(name));
  const known = [...document.querySelectorAll("#list th")].some((heading) => heading.dataset.sort === given.get("sort"));
  Object.assign(state, known ? { sort: given.get("sort"), sign: given.get("sign") === "1" ? 1 : -1 } : FIRST);
  findReplies();
  const wanted = (reply) => reply.id === given.get("id") && reply.turn === Number(given.get("at")) && reply.run.label === given.get("in");
  const open = replies.find(wanted);
  byId("lost").hidden = Boolean(open) || !given.has("id");
  state.start = 0;
  show(open ?? state.found[0], pageOf(state.found[given.get("start")] ?? open));
  showLink();
  if (location.hash.startsWith("#transcripts?")) {
    byId("transcripts").scrollIntoView();
    focusRow();
    if (open) pane.scrollIntoView({ block: "nearest" }); // for a phone
  }
}

function setFilters(valueOf) {
  for (const filter of filters) {
    const [value, options] = [valueOf(filter.name), [...(filter.options ?? [])]];
    const usual = options.find((option) => option.defaultSelected)?.value ?? "";
    filter.value = value && (!filter.options || options.some((option) => option.value === value)) ? value : usual;
  }
}

function step(event) {
  const by = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by || event.altKey || event.metaKey) return;
  event.preventDefault();
  const next = state.found[state.start + (placeOnPage() < 0 ? 0 : placeOnPage() + by)];
  if (next) choose(next);
  focusRow();
}

function turnPage(button, by) {
  choose(state.found[state.start + by]);
  if (button.disabled) focusRow(); // a disabled button would lose the focus
}

function addOptions() {
  const distinct = (values) => [...new Set(values)].filter(Boolean);
  for (const name of distinct(runs.map((run) => run.name))) {
    const parts = runs.filter((run) => run.name === name);
    if (parts.length > 1) field.run.append(new Option(`All of ${name}`, name));
    field.run.append(...parts.map((run) => new Option(run.label, run.label)));
  }
  const [feelings, tested] = [distinct(runs.flatMap((run) => run.feelings)), runs.find((run) => run.feeling)?.feeling];
  field.feeling.append(...feelings.map((name) => new Option(name, name, name === tested)));
  field.turn.append(...distinct(replies.map((reply) => reply.turn)).sort((a, b) => a - b).map((turn) => new Option(turn)));
  field.answer.append(...distinct(replies.map((reply) => reply.answer)).sort().map((answer) => new Option(answer)));
  byId("transcripts").classList.toggle("unread", !feelings.length);
  byId("transcripts").classList.toggle("no-puzzle", field.answer.length < 2);
}

function listen() {
  form.oninput = (event) => ({ feeling: recolour, search }[event.target.name] ?? refresh)();
  form.onsubmit = (event) => event.preventDefault();
  form.onreset = (event) => {
    event.preventDefault();
    setFilters(() => "");
    Object.assign(state, FIRST);
    refresh();
  };
  byId("calm").onclick = () => {
    const sign = Number(byId("calm").dataset.sign);
    [field.rating.value, field.reading.value] = [field.rating.options[1].value, sign > 0 ? "80-100" : "0-20"];
    Object.assign(state, { sort: "reading", sign: -sign });
    refresh();
  };
  byId("previous").onclick = ({ target }) => turnPage(target, -PAGE);
  byId("next").onclick = ({ target }) => turnPage(target, PAGE);
  byId("link").onclick = copyLink;
  for (const heading of document.querySelectorAll("#list th")) {
    heading.onclick = () => {
      const sort = heading.dataset.sort;
      Object.assign(state, { sort, sign: sort === state.sort ? -state.sign : heading.classList.contains("n") ? -1 : 1 });
      refresh();
    };
  }
  byId("list").onkeydown = step;
  addEventListener("hashchange", () => {
    if (viewInAddress() && viewInAddress() !== view()) restore();
    else if (location.hash.startsWith("#transcripts")) focusRow(); // so that the arrow keys work at once
  });
}

addOptions();
listen();
restore();
