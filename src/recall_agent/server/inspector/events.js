// The views of events and commitments.

import { TIME_ZONE, api, h } from "./kit.js";
import { formatCount, formatKey, formatTime, linkToRecord, renderBadge, renderEmpty, renderSection } from "./rows.js";

const DAY_MS = 86_400_000;
const CHARTS_PER_PAGE = 12;
const PLOT = { width: 360, top: 16, height: 100, maxBarWidth: 28 };

// A calendar date is the same in every time zone.
const formatDate = (date) => new Date(date.slice(0, 10)).toLocaleDateString([], { dateStyle: "medium", timeZone: "UTC" });
const countDays = (first, last) => (new Date(last) - new Date(first)) / DAY_MS;
const countMonths = (date) => new Date(date).getUTCFullYear() * 12 + new Date(date).getUTCMonth();
const formatFigure = ({ total, unit, count }) => (total === null ? formatCount(count, "event") : `${total} ${unit}`.trim());
const aggregateEvents = (query) => api("/events/aggregate", { ...query, time_zone: TIME_ZONE });

export async function renderEvents() {
  const { aggregates, pending_count } = await aggregateEvents();
  const remaining = aggregates.filter((series) => series.count).toSorted((a, b) => b.count - a.count);
  const charts = h("div.charts");
  const more = h("button", { onclick: showCharts }, "Show more");
  async function showCharts() {
    charts.append(...await Promise.all(remaining.splice(0, CHARTS_PER_PAGE).map(renderSeries)));
    more.hidden = !remaining.length;
  }
  await showCharts();
  return h("section", h("h2", "Events"),
    h("p.soft", "Exact totals of each series. Click a bar to open its latest event. ",
      pending_count > 0 && h("span.warn", `Events in ${formatCount(pending_count, "pending message")} are not counted yet.`)),
    charts.firstChild ? [charts, more] : renderEmpty("No event is recorded."));
}

// A series includes the longer keys that start with its key. Each unit has its own chart.
async function renderSeries({ group: key, entity, fact_ids: ownIds }) {
  const totals = await aggregateEvents({ key, entity });
  const series = totals.aggregates.find(({ fact_ids }) => fact_ids.includes(ownIds[0]));
  if (!series) return "";
  const dayCount = countDays(series.first_date, series.last_date);
  const period = dayCount <= 62 ? "day" : dayCount <= 400 ? "week" : "month";
  const { aggregates } = await aggregateEvents({ key, entity, group_by: period });
  const ids = new Set(series.fact_ids);
  const groups = aggregates.filter((group) => ids.has(group.fact_ids[0]));
  const name = formatKey(key) + (entity === "user" ? "" : ` (${entity})`);
  return h("figure", h("figcaption", h("span", name), h("span", formatFigure(series))),
    h("small", `${formatCount(series.count, "event")}, by ${period} `),
    series.count > ownIds.length && renderBadge("includes longer keys"),
    series.from_outside && renderBadge("untrusted", "warn"),
    series.unconfirmed_ids.length > 0 && renderBadge(`${series.unconfirmed_ids.length} unconfirmed left out`, "warn"),
    groups.length > 0 && renderBarChart(groups, period, name));
}

// A period with no events keeps its slot, so that the horizontal axis is linear in time.
function renderBarChart(groups, period, name) {
  const [first, last] = [groups[0], groups.at(-1)];
  const getSlot = ({ group }) => period === "month"
    ? countMonths(group) - countMonths(first.group)
    : countDays(first.group, group) / (period === "week" ? 7 : 1);
  const getValue = (group) => (groups.some(({ total }) => total !== null) ? Number(group.total) : group.count);
  const values = groups.map(getValue);
  const [minimum, maximum] = [Math.min(0, ...values), Math.max(0, ...values)];
  const toY = (value) => PLOT.top + (PLOT.height * (maximum - value)) / (maximum - minimum || 1);
  const slotWidth = PLOT.width / (getSlot(last) + 1);
  const width = Math.max(1, Math.min(slotWidth * 0.8, PLOT.maxBarWidth));
  const renderBar = (group, index) => h("svg:a", linkToRecord(group.fact_ids.at(-1)),
    h("svg:title", `${group.group}: ${formatFigure(group)}`),
    h("svg:rect.bar", {
      x: (getSlot(group) + 0.5) * slotWidth - width / 2, y: toY(Math.max(0, values[index])),
      width, height: Math.max(1, Math.abs(toY(values[index]) - toY(0))), rx: 2,
    }));
  const renderGridLine = (value) => h("svg:line", { x1: 0, x2: PLOT.width, y1: toY(value), y2: toY(value) });
  const labelY = PLOT.top + PLOT.height + 15;
  return h("svg:svg", { viewBox: `0 0 ${PLOT.width} ${labelY + 3}`, role: "group", "aria-label": `${name}, by ${period}` },
    [maximum, 0].map(renderGridLine),
    h("svg:text", { x: 0, y: PLOT.top - 4 }, maximum ? formatFigure(groups[values.indexOf(maximum)]) : "0"),
    groups.map(renderBar),
    h("svg:text", { x: 0, y: labelY }, formatDate(first.first_date)),
    h("svg:text.end", { x: PLOT.width, y: labelY }, last.last_date !== first.first_date && formatDate(last.last_date)));
}

export async function renderCommitments() {
  const commitments = await api("/commitments", { status: "all" });
  const groups = Map.groupBy(commitments, (fact) => (isOverdue(fact) ? "overdue" : fact.commitment_status));
  const renderGroup = (name) => renderSection(name, groups.has(name) && h("div.rows", groups.get(name).map(renderCommitment)));
  return h("section", h("h2", "Commitments"),
    commitments.length ? ["overdue", "open", "done", "cancelled"].map(renderGroup) : renderEmpty("No commitment is recorded."));
}

function isOverdue({ commitment_status, due_at, all_day, expires_at }) {
  if (commitment_status !== "open" || !due_at || expires_at) return false; // An appointment expires.
  return new Date(all_day ? `${due_at.slice(0, 10)}T23:59:59` : due_at) < Date.now();
}

function renderCommitment(fact) {
  const { due_at, all_day } = fact;
  const dueDate = due_at && (all_day ? formatDate(due_at) : formatTime(due_at));
  return h(fact.commitment_status === "open" ? "a.row" : "a.row.past", linkToRecord(fact.id),
    h("div", h("p", fact.value), fact.quote && h("p.soft", h("q", fact.quote))),
    h("div.meta", fact.adopted && renderBadge("untrusted", "warn"),
      h(isOverdue(fact) ? "time.bad" : "time", dueDate ? `due ${dueDate}` : "no due date")));
}
