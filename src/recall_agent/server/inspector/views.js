// Each view fetches what it shows and returns an element.

import { TIME_ZONE, api, buildLink, confirmDialog, getRoute, h, notify, refresh } from "./kit.js";
import {
  SUMMARIES, formatCount, formatCounts, formatDay, formatKey, formatTime, isCurrent, linkToRecord,
  renderBadge, renderEmpty, renderRow, renderRows, renderSection,
} from "./rows.js";

const GRAPH_SIZE = 31;
const PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 200;
export const SECTIONS = {
  profile: "Profile", fact: "Facts", events: "Events", commitments: "Commitments", graph: "Graph",
  episode: "Episodes", message: "Messages", document: "Documents", rejection: "Rejected claims", audit: "Audit log",
};

export async function renderProfile({ overview }) {
  const card = (fact) => h("a.card", linkToRecord(fact.id), h("small", formatKey(fact.key)), h("p", fact.value));
  const latest = await api("/records", { kind: "fact", limit: 6 });
  return h("section", h("h2", "Profile"), h("p.soft", "What the model is told at every turn, from the top, as far as its budget goes."),
    overview.profile.length ? h("div.cards", overview.profile.map(card)) : renderEmpty("Nothing in this profile yet."),
    renderSection("Latest facts", renderRows(latest.records)));
}

export async function renderRecords({ view }) {
  const results = h("div", { "aria-live": "polite" });
  const more = h("button", { onclick: () => showMatches(limit + PAGE_SIZE) }, "Show more");
  const filter = h("input.filter", { type: "search", "aria-label": "Filter", placeholder: "Filter", oninput: () => showMatches(PAGE_SIZE) });
  const loaded = [];
  let cursor, limit, pendingPage;
  let updateCount = 0;

  async function loadPage() {
    const page = await api("/records", { kind: view, cursor, limit: filter.value ? MAX_PAGE_SIZE : PAGE_SIZE });
    loaded.push(...page.records.map((record) => ({ record, text: getFilterText(record) })));
    cursor = page.next ?? null;
  }

  // Loads pages until `limit` records match, so that the filter covers the whole memory.
  async function showMatches(newLimit) {
    limit = newLimit;
    const update = ++updateCount;
    const terms = filter.value.toLowerCase().split(/\s+/);
    const listMatches = () => loaded.filter(({ text }) => terms.every((term) => text.includes(term)));
    more.disabled = true;
    try {
      while (cursor !== null && listMatches().length < limit) {
        if (filter.value) results.replaceChildren(renderEmpty(`Searched ${formatCount(loaded.length, "record")}…`));
        await (pendingPage ??= loadPage().finally(() => (pendingPage = null)));
        if (update !== updateCount || (update > 1 && !filter.isConnected)) return;
      }
    } finally {
      more.disabled = false;
    }
    const matches = listMatches();
    const records = matches.slice(0, limit).map(({ record }) => record);
    const list = view === "message" ? h("div", renderThreads(records)) : renderRows(records);
    results.replaceChildren(records.length ? list : renderEmpty(loaded.length ? "Nothing matches." : "Nothing here yet."));
    more.hidden = cursor === null && matches.length <= limit;
  }

  await showMatches(PAGE_SIZE);
  return h("section", h("div.title", h("h2", SECTIONS[view]), loaded.length > 0 && filter), results, more);
}

function getFilterText(record) {
  const parts = [...SUMMARIES[record.kind](record), record.thread, record.key, formatDay(record.at)];
  return parts.filter(Boolean).map((part) => part.textContent ?? part).join("\n").toLowerCase();
}

// The most recent thread comes first, and its messages are in the order of the conversation.
function renderThreads(messages) {
  const compare = (a, b) => new Date(a.at) - new Date(b.at) || a.position - b.position;
  return [...Map.groupBy(messages, (message) => message.thread)].map(([thread, group]) =>
    h("details.thread", { open: "" }, h("summary", thread), renderRows(group.toSorted(compare))));
}

export async function renderSearch({ query = "" }) {
  const found = await api("/search", { body: { query, time_zone: TIME_ZONE } });
  const given = [found.profile, found.text].filter(Boolean).join("\n\n");
  const signal = ([name, value]) => value && renderBadge(`${name} ${value > 0 ? "+" : ""}${value.toFixed(2)}`);
  const hit = (item) => h("a.row", linkToRecord(item.id),
    h("div", h("p", item.text), h("p.signals", Object.entries(item.signals).map(signal))),
    h("div.meta", renderBadge(item.kind), h("b", item.score.toFixed(2)), h("time", formatDay(item.at))));
  return h("section", h("h2", "What the model would be given"),
    h("p.soft", `About ${formatCount(Math.ceil(given.length / 4), "token")}, for this message in a new thread.`),
    given ? h("pre", { tabindex: 0 }, given) : renderEmpty("Nothing: no memory is relevant enough."),
    renderSection("Scores, and the parts that add up to each", found.items.length && h("div.rows", found.items.map(hit))));
}

export async function renderGraph({ entity }) {
  const { entities, relations } = await api("/graph", { entity, limit: GRAPH_SIZE });
  if (!entities.length) return h("section", h("h2", "Graph"), renderEmpty("Nothing is known about this entity."));
  const spots = layOutRings(entities, relations);
  const labels = Map.groupBy(relations, (r) => JSON.stringify([r.source, r.target].sort()));
  const edge = (group) => {
    const [[x1, y1], [x2, y2]] = [spots.get(group[0].source), spots.get(group[0].target)];
    const text = group.map((r) => formatKey(r.key)).join(", ");
    const middle = { x: x1 + (x2 - x1) * 0.56, y: y1 + (y2 - y1) * 0.56 + 4 };
    return h("svg:a.edge", linkToRecord(group[0].fact_id),
      h("svg:title", group.map((r) => `${r.source} → ${formatKey(r.key)} → ${r.target}`).join("\n")),
      h("svg:line", { x1, y1, x2, y2, "stroke-width": Math.min(1 + group[0].strength / 2, 5) }),
      labels.size <= 20 && h("svg:text", middle, truncateLabel(text)));
  };
  const node = ({ name, type, distance }) => {
    const [cx, cy] = spots.get(name);
    return h(`svg:a.node.ring-${distance}`, { href: buildLink({ view: "graph", entity: name }) },
      h("svg:title", `${name} (${type})`), h("svg:circle", { cx, cy, r: distance ? 9 : 15 }),
      h("svg:text", { x: cx, y: cy + (!distance ? 33 : cy < 0 ? -16 : 26) }, truncateLabel(name)));
  };
  const arrow = h("svg:marker", { id: "arrow", refX: 20, orient: "auto", markerUnits: "userSpaceOnUse" },
    h("svg:path", { d: "M0-4 9 0 0 4" }));
  const limited = entities.length === GRAPH_SIZE ? "Only the nearest entities are drawn. " : "";
  return h("section", h("h2", "Graph"),
    h("p.soft", `${limited}Click an entity to centre it, or a relation to see its source.`),
    h("svg:svg", { viewBox: "-450 -260 900 520" }, arrow, [...labels.values()].map(edge), entities.map(node)),
    renderSection(`More about ${entities[0].name}`, renderRows(entities[0].facts.toReversed())));
}

const truncateLabel = (text) => ([...text].length > 22 ? `${[...text].slice(0, 21).join("")}…` : text);

// A ring for each distance. Going round depth first keeps related entities side by side.
function layOutRings([centre, ...others], relations) {
  const joined = (a, b) => relations.some((r) => r.source === a.name && r.target === b.name);
  const neighbours = (a) => others.filter((b) => joined(a, b) || joined(b, a));
  const order = new Set();
  const visit = (entity) => order.has(entity) || (order.add(entity) && neighbours(entity).forEach(visit));
  others.toSorted((a, b) => neighbours(a).length - neighbours(b).length).forEach(visit);
  const spot = ({ name, distance }, index) => {
    const angle = (2 * Math.PI * (index + 0.3)) / order.size;
    const radius = distance > 1 ? 225 : order.size > 16 ? 150 + (index % 2) * 55 : 175;
    return [name, [Math.sin(angle) * radius * 1.6, -Math.cos(angle) * radius]];
  };
  return new Map([[centre.name, [0, 0]], ...[...order].map(spot)]);
}

export async function renderDetails(id) {
  if (!id) return "";
  const close = h("a.close", { href: buildLink({ ...getRoute(), id: "" }), "aria-label": "Close" }, "×");
  const why = await findProvenance(id);
  if (!why) return h("section", close, renderEmpty("This record is gone."));
  const { record } = why;
  const [headline, , ...badges] = SUMMARIES[record.kind](record);
  return h("section", close, h("small", record.kind), h("h2", headline),
    h("div.meta", badges, h("time", formatTime(record.at))),
    await DETAILS[record.kind](record, why),
    renderSection("Rejected claims", renderRows(why.rejections.filter((claim) => claim.id !== id))),
    renderSection("Memories shown in that turn", renderRows(why.shown)),
    renderSection("Left out for lack of tokens", await renderNearMisses(why.near_misses)),
    h("footer",
      record.kind === "fact" && h("button", { onclick: () => correctFact(record) }, "Correct"),
      record.commitment_status && isCurrent(record) && renderStatusButtons(record),
      record.kind === "document" && h("button.danger", { onclick: () => forgetDocument(record) }, "Forget document"),
      record.kind !== "audit" && h("button.danger", { onclick: () => forgetRecord(record) }, "Forget")));
}

const findProvenance = (id) => api("/why", { id }).catch((error) => {
  if (error.status !== 404) throw error;
});

async function renderNearMisses(nearMisses) {
  const rows = await Promise.all(nearMisses.map(async ({ id, score }) => {
    const why = await findProvenance(id);
    const scoreBadge = renderBadge(`score ${score.toFixed(2)}`);
    return why ? renderRow(why.record, scoreBadge) : h("div.row", h("p.soft", "Deleted, or in a space."), scoreBadge);
  }));
  return rows.length > 0 && h("div.rows", rows);
}

const DETAILS = {
  async fact(fact, { message, replaced }) {
    // The other events or commitments of a key are not versions of this one.
    const versions = fact.item_id ? [...replaced, fact] : await api("/history", { entity: fact.entity, key: fact.key });
    const event = (f) => h(isCurrent(f) ? "li.now" : "li", h("a", linkToRecord(f.id), f.item_id ? f.text : f.value),
      h("small", f.valid_until ? `${formatDay(f.at)} to ${formatDay(f.valid_until)}` : `since ${formatDay(f.at)}`));
    return [
      renderSection("Why it is believed", message ? h("blockquote", highlightQuote(message.text, fact.quote))
        : fact.quote ? h("blockquote", fact.quote) : h("p.soft", fact.author ? `Added by ${fact.author}.` : "No stored message: it was set directly or imported.")),
      renderSection(`History of ${formatKey(fact.key)}`, h("ol.timeline", versions.toReversed().map(event))),
      h("p.soft", `Importance ${fact.importance.toFixed(2)} · said ${fact.mentions}× · shown ${fact.uses}×`),
    ];
  },
  episode: (episode) => [
    renderSection("Steps", episode.steps.map((s) => h("p", h("code", `${s.tool} ${s.arguments}`), !s.ok && renderBadge("failed", "bad")))),
    ...["outcome", "feedback", "lesson"].map((field) => renderSection(field, episode[field] && h("p", episode[field]))),
  ],
  message: (message) => renderSection("Thread", h("p", message.thread)),
  rejection: (claim) => renderSection("Reason", h("p", claim.reason)),
  bookmark: (bookmark) => renderSection("Summary", h("p", bookmark.summary)),
  document: (passage) => renderSection(`Passage ${passage.position + 1}`, h("pre", passage.text)),
  audit: (entry) => renderSection(entry.reason, entry.ids.slice(0, 50).map((id) => h("p", h("a", linkToRecord(id), h("code", id))))),
};

function highlightQuote(text, quote) {
  const start = quote ? text.indexOf(quote) : -1;
  return start < 0 ? text : [text.slice(0, start), h("mark", quote), text.slice(start + quote.length)];
}

async function correctFact(fact) {
  const input = h("input", { value: fact.negative ? fact.retracts : fact.value, required: "", "aria-label": "New value" });
  const quantity = fact.quantity && h("input", { value: fact.quantity, required: "", inputmode: "decimal", "aria-label": "Quantity" });
  const note = h("p.soft", "The old value stays in the history.");
  if (!(await confirmDialog(`Correct ${formatKey(fact.key)}`, [input, quantity, note], "Save"))) return;
  const { id } = await api(`/facts/${fact.id}`, { method: "PATCH", body: { value: input.value, quantity: quantity?.value } });
  redraw(id, "Corrected.");
}

function renderStatusButtons({ id, commitment_status }) {
  const titles = commitment_status === "open" ? { done: "Done", cancelled: "Cancel it" } : { open: "Reopen" };
  const setStatus = async (status) => redraw((await api(`/commitments/${id}/close`, { body: { status } })).id, `Marked as ${status}.`);
  return Object.entries(titles).map(([status, title]) => h("button", { onclick: () => setStatus(status) }, title));
}

async function forgetRecord({ id }) {
  const preview = await api("/forget", { body: { id, dry_run: true } });
  const list = h("ul", preview.records.map((record) => h("li", SUMMARIES[record.kind](record)[0])));
  if (!(await confirmDialog(`Forget ${formatCounts(preview.counts)}?`, [list, h("p.soft", "This cannot be undone.")], "Forget for good"))) return;
  const { counts } = await api("/forget", { body: { id } });
  redraw("", `Forgot ${formatCounts(counts)}.`);
}

async function forgetDocument({ name }) {
  if (!(await confirmDialog(`Forget all of ${name}?`, h("p.soft", "This cannot be undone."), "Forget for good"))) return;
  await api("/documents", { method: "DELETE", name });
  redraw("", `Forgot ${name}.`);
}

function redraw(id, notice) {
  history.replaceState(null, "", buildLink({ ...getRoute(), id }));
  refresh();
  notify(notice);
}
