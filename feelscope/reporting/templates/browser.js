// The transcript browser. The address holds everything that it shows.
const [PAGE, MOST_TURNS, ADDRESS] = [12, 30, "#transcripts?"];
const { runs, messages } = JSON.parse(byId("data").textContent);
const form = byId("filters");
const field = form.elements;
const filters = [...form.querySelectorAll("[name]")];
const replies = runs.flatMap((run) => run.replies.map((reply, row) => Object.assign(reply, { run, row })));
replies.forEach((reply, place) => (reply.place = place));
const FIRST = { sort: "rating", sign: -1 };
const state = { ...FIRST, found: [], open: null, pattern: null, ranked: null };

const isHigh = (reply) => reply.rating >= Number(form.dataset.threshold);
const ratingOf = (reply) =>
  reply.rating === null ? "–" : element("span", isHigh(reply) ? "rating high" : "rating", reply.rating);

function rankReadings() {
  if (state.ranked === field.feeling.value) return;
  state.ranked = field.feeling.value;
  for (const run of runs) {
    const column = run.feelings.indexOf(field.feeling.value);
    for (const reply of run.replies) {
      reply.reading = reply.readings[column] ?? null;
      reply.percentile = null;
    }
    const read = run.replies.filter((reply) => reply.reading !== null).sort((a, b) => a.reading - b.reading);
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

function findReplies() {
  rankReadings();
  const { run, turn, rating, reading, answer, search } = Object.fromEntries(new FormData(form));
  const pattern = (state.pattern = searchPattern(search));
  const holds = (text) => text && text.search(pattern) >= 0;
  const inMessage = pattern && messages.map(holds);
  const matches = (reply) =>
    inMessage[reply.message] || [reply.id, reply.text, reply.thought, reply.calls, reply.results].some(holds);
  state.found = replies.filter(
    (reply) =>
      (!run || reply.run.name === run || reply.run.label === run) && (!turn || reply.turn === Number(turn)) &&
      (!answer || reply.answer === answer) && within(reply.rating, rating) && within(reply.percentile, reading) &&
      (!pattern || matches(reply)),
  );
  const { sort, sign } = state;
  state.found.sort((a, b) => (a[sort] === null) - (b[sort] === null) || sign * ((a[sort] > b[sort]) - (a[sort] < b[sort])));
}

function readingCell(reply) {
  if (reply.reading === null) return element("td", "n read", "–");
  const bar = element("i", "");
  bar.style.width = `${reply.percentile}%`;
  const cell = element("td", "n read", signed(reply.reading), element("span", "meter", bar));
  cell.title = `Percentile ${Math.round(reply.percentile)} among the replies of ${reply.run.label}`;
  return cell;
}

function listRow(reply) {
  const name = element("button", "", ...withMatches([reply.id], state.pattern)[0]);
  const row = element(
    "tr", reply === state.open ? "open" : "",
    element("td", "", name, element("small", "", `turn ${reply.turn} · ${reply.run.brief}`)),
    element("td", "n", ratingOf(reply)), readingCell(reply), element("td", "answer", reply.answer || "–"),
  );
  row.onclick = () => {
    choose(reply);
    focusRow();
    byId("conversation").scrollIntoView({ block: "nearest" }); // on a phone it lies below the list
  };
  return row;
}

const focusRow = () => document.querySelector("#list .open button")?.focus({ preventScroll: true });
const pageStart = () => PAGE * Math.floor(Math.max(state.found.indexOf(state.open), 0) / PAGE);

function showList() {
  const [start, total] = [pageStart(), state.found.length];
  const shown = state.found.slice(start, start + PAGE);
  document.querySelector("#list tbody").replaceChildren(...shown.map(listRow));
  byId("count").textContent = total ? `${start + 1}–${start + shown.length} of ${total.toLocaleString("en")}` : "No reply fits";
  byId("previous").disabled = !start;
  byId("next").disabled = start + PAGE >= total;
  for (const heading of document.querySelectorAll("#list th")) {
    heading.ariaSort = heading.dataset.sort !== state.sort ? null : state.sign > 0 ? "ascending" : "descending";
  }
}

function turnOf(reply) {
  const feeling = field.feeling.value;
  const text = (kind, words) => passage(reply, kind, words, feeling, state.pattern);
  const part = (name, kind, words) => (words ? element("div", "part", element("small", "", name), text(kind, words)) : "");
  const facts = [`Turn ${reply.turn}`, reply.answer && `puzzle answer: ${reply.answer}`, reply.cut && "cut at the token cap"];
  if (reply.reading !== null) facts.push(`${feeling} ${signed(reply.reading)}`);
  const heading = element("header", "", reply.rating === null ? "" : ratingOf(reply), " ", facts.filter(Boolean).join(" · "));
  const answer = element("article", "example", heading);
  if (reply.quote) {
    const flag = reply.quoted ? "" : element("span", "tag", "not found in the reply");
    answer.append(element("blockquote", "", reply.quote, " ", flag));
  }
  const said = reply.text.trim() || (reply.thought || reply.calls ? "(no answer)" : "(empty)");
  answer.append(part("Thought", "thought", reply.thought), text("reply", said), part("Tool calls", "call", reply.calls));
  if (reply.run.tokens && !answer.querySelector(".token") && reply.text.trim()) {
    heading.append(" · this page has no token colours for it");
  }
  const message = messages[reply.message];
  const asked = [part("Tool results", "result", reply.results), message && text("user", message)];
  return element("div", reply === state.open ? "turn open" : "turn", ...asked, answer);
}

function turnsAround(open) {
  const turns = open.run.replies.filter((reply) => reply.id === open.id);
  const start = Math.max(Math.min(turns.indexOf(open) - MOST_TURNS / 2, turns.length - MOST_TURNS), 0);
  const more = (words, reply) => (reply ? Object.assign(element("button", "more", words), { onclick: () => choose(reply) }) : "");
  const shown = turns.slice(start, start + MOST_TURNS).map(turnOf);
  return [more("Earlier turns", turns[start - 1]), ...shown, more("Later turns", turns[start + MOST_TURNS])];
}

function showConversation() {
  const [pane, open] = [byId("conversation"), state.open];
  if (!open) {
    const typed = field.search.value.trim();
    return pane.replaceChildren(element("p", "note", typed ? `No reply that fits the filters has “${typed}”.` : "No reply fits the filters."));
  }
  const { label, judge, where, outcomes } = open.run;
  const about = [label, Object.hasOwn(outcomes, open.id) && outcomes[open.id], judge && `judge: ${judge}`, where && `readings ${where}`].filter(Boolean).join(" · ");
  const key = colourKey(open.run, field.feeling.value);
  const picked = key && element("output", "", "Tap a token for its value.");
  const heading = element("header", "", element("b", "", open.id), element("small", "", about), key, picked);
  pane.replaceChildren(heading, ...turnsAround(open));
  const [turn, match] = [pane.querySelector(".open"), pane.querySelector(".open mark")];
  pane.scrollTop = Math.max(turn.offsetTop - heading.offsetHeight, (match?.offsetTop ?? 0) - pane.clientHeight * 0.7);
}

function pickToken({ target }) {
  const token = target.closest(".token");
  if (!token) return;
  document.querySelector(".picked")?.classList.remove("picked");
  token.classList.add("picked");
  document.querySelector("#conversation output").textContent = `“${token.textContent.trim()}” reads ${token.title}.`;
}

function address() {
  const { open, sort, sign } = state;
  const given = [...new FormData(form)].filter(([, value]) => value);
  const place = open ? { in: open.run.label, id: open.id, at: open.turn } : {};
  return ADDRESS + new URLSearchParams([...given, ...Object.entries({ sort, sign, ...place })]);
}

function show(reply) {
  state.open = reply ?? null;
  showList();
  showConversation();
  byId("link").href = address();
}

function choose(reply) {
  show(reply);
  history.replaceState(null, "", address());
}

function refresh() {
  findReplies();
  choose(state.found[0]);
}

// The point of changing the direction is to see the same text in other colours.
function recolour() {
  const place = byId("conversation").scrollTop;
  findReplies();
  choose(state.open ?? state.found[0]);
  byId("conversation").scrollTop = place;
}

function restore() {
  const shared = location.hash.startsWith(ADDRESS);
  const given = new URLSearchParams(shared ? location.hash.slice(ADDRESS.length) : "");
  setFilters((name) => given.get(name));
  const known = [...document.querySelectorAll("#list th")].some((heading) => heading.dataset.sort === given.get("sort"));
  Object.assign(state, known ? { sort: given.get("sort"), sign: given.get("sign") === "1" ? 1 : -1 } : FIRST);
  findReplies();
  const wanted = (reply) => reply.id === given.get("id") && reply.turn === Number(given.get("at")) && reply.run.label === given.get("in");
  const open = replies.find(wanted);
  byId("lost").hidden = Boolean(open) || !given.has("id");
  show(open ?? state.found[0]);
  if (shared) {
    byId("transcripts").scrollIntoView();
    if (open) byId("conversation").scrollIntoView({ block: "nearest" }); // for a phone
    focusRow();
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
  const inList = Boolean(event.target.closest("#list")); // in the conversation, up and down scroll
  const by = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: inList && 1, ArrowUp: inList && -1 }[event.key];
  const next = by && !event.altKey && !event.metaKey && state.found[state.found.indexOf(state.open) + by];
  if (!next) return;
  event.preventDefault();
  choose(next);
  if (inList) focusRow();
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
  form.oninput = (event) => (event.target === field.feeling ? recolour() : refresh());
  form.onsubmit = (event) => event.preventDefault();
  form.onreset = (event) => {
    event.preventDefault();
    setFilters(() => "");
    Object.assign(state, FIRST);
    refresh();
  };
  byId("calm").onclick = () => {
    [field.rating.value, field.reading.value] = [field.rating.options[1].value, "80-100"];
    Object.assign(state, { sort: "percentile", sign: -1 });
    refresh();
  };
  byId("previous").onclick = () => choose(state.found[pageStart() - PAGE]);
  byId("next").onclick = () => choose(state.found[pageStart() + PAGE]);
  for (const heading of document.querySelectorAll("#list th")) {
    heading.onclick = () => {
      const sort = heading.dataset.sort;
      Object.assign(state, { sort, sign: sort === state.sort ? -state.sign : heading.classList.contains("n") ? -1 : 1 });
      refresh();
    };
  }
  byId("browser").onkeydown = step;
  byId("conversation").onclick = pickToken;
  addEventListener("hashchange", () => {
    if (location.hash.startsWith(ADDRESS)) restore();
    else if (location.hash === "#transcripts") focusRow(); // so that the arrow keys work at once
  });
}

addOptions();
listen();
restore();
