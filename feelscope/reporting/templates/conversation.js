// The pane that shows one conversation.
const MOST_TURNS = 30;
const pane = byId("conversation");
let placed = 0; // where this script last scrolled the pane to

function turnOf(reply) {
  const [feeling, pattern] = [field.feeling.value, state.pattern];
  const text = (kind, words) => passage(reply, kind, words, feeling, pattern);
  const part = (name, kind, words) => (words ? element("div", "part", element("small", "", name), text(kind, words)) : "");
  const facts = [`Turn ${reply.turn}`, reply.answer && `puzzle answer: ${reply.answer}`, reply.cut && CUT, reply.stopped && STOPPED];
  if (reply.reading !== null) facts.push(`${feeling} ${signed(reply.reading)}`);
  const heading = element("header", "", reply.rating === null ? "" : ratingOf(reply), " ", ...marked(facts.filter(Boolean).join(" · "), pattern));
  const answer = element("article", "example", heading);
  if (reply.quote) {
    const flag = reply.quoted ? "" : element("span", "tag", "not found in the reply");
    answer.append(element("blockquote", "", element("small", "", "The judge's quote"), ...marked(reply.quote, pattern), " ", flag));
  }
  const said = reply.text.trim() || (reply.thought || reply.calls ? "(no answer)" : "(empty)");
  answer.append(part("Thought", "thought", reply.thought), text("reply", said), part("Tool calls", "call", reply.calls));
  if (reply.run.tokens && !answer.querySelector(".token") && reply.text.trim()) {
    heading.append(" · this page has no token colours for it");
  }
  const message = messages[reply.message];
  const asked = [part("Tool results", "result", reply.results), message && text("user", message)];
  return Object.assign(element("div", reply === state.shown ? "turn open" : "turn", ...asked, answer), { reply });
}

function turnsAround(open) {
  const turns = open.run.replies.filter((reply) => reply.id === open.id);
  const start = Math.max(Math.min(turns.indexOf(open) - MOST_TURNS / 2, turns.length - MOST_TURNS), 0);
  const goTo = (reply) => () => {
    choose(reply);
    pane.focus({ preventScroll: true }); // the button is gone
  };
  const more = (words, reply) => (reply ? Object.assign(element("button", "more", words), { onclick: goTo(reply) }) : "");
  const shown = turns.slice(start, start + MOST_TURNS).map(turnOf);
  return [more("Earlier turns", turns[start - 1]), ...shown, more("Later turns", turns[start + MOST_TURNS])];
}

function showConversation() {
  const open = state.open;
  if (!open) {
    const typed = field.search.value.trim();
    return pane.replaceChildren(element("p", "note", typed ? `No reply that fits the filters has “${typed}”.` : "No reply fits the filters."));
  }
  const { label, judge, where } = open.run;
  const about = [label, open.outcome, judge && `judge: ${judge}`, where && `readings ${where}`].filter(Boolean).join(" · ");
  const key = colourKey(open.run, field.feeling.value);
  const picked = key && element("output", "", "Pick a token for its value, with a tap or with ← and →.");
  const [name, details] = [open.id, about].map((text) => marked(text, state.pattern));
  const heading = element("header", "", element("b", "", ...name), element("small", "", ...details), key, picked);
  pane.replaceChildren(heading, ...turnsAround(open));
  const [turn, match] = [pane.querySelector(".open"), pane.querySelector(".open mark")];
  scrollPane(Math.max(turn.offsetTop, (match?.offsetTop ?? 0) - 100) - heading.offsetHeight);
}

function scrollPane(top) {
  pane.scrollTop = top;
  placed = pane.scrollTop;
}

// The address follows the turn that is being read.
function readTurn(turn) {
  if (!turn || turn.reply === state.shown) return;
  pane.querySelector(".open").classList.remove("open");
  turn.classList.add("open");
  state.shown = turn.reply;
  remember();
}

function followScroll() {
  if (pane.scrollTop === placed) return;
  placed = null;
  const [turns, line] = [[...pane.querySelectorAll(".turn")], pane.scrollTop + pane.firstChild.offsetHeight + 60];
  const atEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 1;
  readTurn(atEnd ? turns.at(-1) : turns.find((turn) => turn.offsetTop + turn.offsetHeight > line));
}

function pickToken(token) {
  if (!token) return;
  pane.querySelector(".picked")?.classList.remove("picked");
  token.classList.add("picked");
  pane.querySelector("output").textContent = `“${token.textContent.trim()}” reads ${token.title}.`;
  readTurn(token.closest(".turn"));
}

function stepToken(by) {
  const [tokens, picked] = [[...pane.querySelectorAll(".token")], pane.querySelector(".open .picked")];
  const token = picked ? tokens[Math.min(Math.max(tokens.indexOf(picked) + by, 0), tokens.length - 1)] : pane.querySelector(".open .token");
  if (!token) return;
  pickToken(token);
  token.style.scrollMarginBlock = `${pane.firstChild.offsetHeight + 10}px 20px`; // clear of the heading
  token.scrollIntoView({ block: "nearest" });
  placed = pane.scrollTop;
}

pane.onscroll = followScroll;
pane.onclick = ({ target }) => {
  readTurn(target.closest(".turn"));
  pickToken(target.closest(".token"));
};
pane.onkeydown = (event) => {
  const by = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  if (event.key === "Escape") focusRow();
  if (!by || event.altKey || event.metaKey) return;
  event.preventDefault();
  stepToken(event.shiftKey ? 10 * by : by);
};
