// Formatting, and the row that stands for a record in every list.

import { buildLink, getRoute, h } from "./kit.js";

export const formatDay = (time) => time.startsWith("1000-") ? "undated" : new Date(time).toLocaleDateString([], { dateStyle: "medium" });
export const formatTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const formatKey = (key) => key.replaceAll("_", " ");
export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const formatCounts = (counts) => Object.entries(counts).map(([kind, n]) => formatCount(n, kind)).join(", ");
export const renderBadge = (text, tone = "plain") => text && h(`span.badge.${tone}`, text);
export const renderEmpty = (text) => h("p.empty", text);
export const renderSection = (title, ...content) => content.flat().some(Boolean) && [h("h3", title), ...content];
export const linkToRecord = (id) => ({ href: buildLink({ ...getRoute(), id }), "data-id": id });
export const isCurrent = (fact) => getValidity(fact) === "current";

function getValidity(fact) {
  if (fact.status === "repeat") return "repeat";
  if (fact.valid_until && new Date(fact.valid_until) <= Date.now()) return "replaced";
  if (fact.expires_at && new Date(fact.expires_at) <= Date.now()) return "expired";
  if (new Date(fact.at) > Date.now()) return "not yet";
  return fact.confirmed ? "current" : "unsure";
}

// For each kind of record: its headline, a second line, and badges.
export const SUMMARIES = {
  fact: (f) => [f.text, f.quote && h("q", f.quote), renderBadge(getValidity(f), isCurrent(f) ? "good" : "warn"), f.type !== "fact" && renderBadge(f.type),
    f.adopted && renderBadge("untrusted", "warn")],
  message: (m) => [m.text, "", renderBadge(m.name ?? m.role), m.status !== "read" && renderBadge(m.status, "warn")],
  episode: (e) => [e.task, e.lesson && `Lesson: ${e.lesson}`,
    e.success !== null && (e.success ? renderBadge("succeeded", "good") : renderBadge("failed", "bad")),
    e.steps.length && renderBadge(formatCount(e.steps.length, "step"))],
  bookmark: (b) => [b.request, b.summary, renderBadge("thread summary")],
  document: (d) => [d.section || d.name, d.text, renderBadge(d.name)],
  rejection: (r) => [r.claim, r.reason, renderBadge("rejected", "bad")],
  audit: (a) => [`${a.action} ${formatCount(a.ids.length, "record")}`, a.reason, renderBadge(a.actor)],
};

export function renderRow(record, extraBadge) {
  const [headline, second, ...badges] = SUMMARIES[record.kind](record);
  const past = record.kind === "fact" && !isCurrent(record) ? ".past" : "";
  return h(`a.row${past}`, linkToRecord(record.id),
    h("div", h("p", headline), second && h("p.soft", second)),
    h("div.meta", extraBadge, badges, h("time", (record.kind === "audit" ? formatTime : formatDay)(record.at))));
}

export const renderRows = (list) => list.length > 0 && h("div.rows", list.map((record) => renderRow(record)));
