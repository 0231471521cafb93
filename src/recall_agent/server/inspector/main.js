// Renders the page for the URL's fragment, and authenticates.

import { renderCommitments, renderEvents } from "./events.js";
import { $, api, buildLink, getRoute, h, navigate, notify, refresh, request, session } from "./kit.js";
import { SECTIONS, renderDetails, renderGraph, renderProfile, renderRecords, renderSearch } from "./views.js";

const VIEWS = new Map(Object.entries({
  profile: renderProfile, graph: renderGraph, search: renderSearch, events: renderEvents, commitments: renderCommitments,
}));
const LOCAL_USER = "local";

// The list stays as it is, pages and scroll included, when only the selection changes.
let renderedRoute = null;
let renderCount = 0;

async function renderPage(event) {
  const renderId = ++renderCount;
  if (event?.isTrusted) notify("");
  try {
    await selectDefaultUser();
    const { id, ...route } = getRoute();
    const isSameView = event?.isTrusted && JSON.stringify(route) === renderedRoute;
    const [page, aside] = await Promise.all([isSameView || loadView(route), renderDetails(id)]);
    if (renderId !== renderCount) return;
    if (!isSameView) showView(page, route);
    $("aside").replaceChildren(aside);
    for (const row of document.querySelectorAll("[data-id]")) {
      row.classList.toggle("selected", row.dataset.id === id);
    }
  } catch (error) {
    if (renderId !== renderCount) return;
    renderedRoute = null;
    for (const part of ["nav", "main", "aside"]) $(part).replaceChildren();
    if (error.status === 401) askForToken(session.token && error.message);
    else $("main").append(h("p.empty", error.message));
  }
}

// If the URL names no user, selects `local` if that user has records, or else the first user.
async function selectDefaultUser() {
  if (session.token || getRoute().user || getRoute().space) return;
  const [[first], fromLocal] = await Promise.all([api("/users", { limit: 1 }), api("/users", { after: LOCAL_USER.slice(0, -1) })]);
  const user = fromLocal.includes(LOCAL_USER) ? LOCAL_USER : first ?? LOCAL_USER;
  if (!getRoute().user) history.replaceState(null, "", buildLink({ ...getRoute(), user }));
}

// Moves `?user_id=` and `?space=`, which the HTTP routes take, into the fragment.
function applyQueryParameters() {
  const { user_id: user, space } = Object.fromEntries(new URLSearchParams(location.search));
  history.replaceState(null, "", location.pathname + buildLink({ user, space, ...getRoute() }));
}

async function loadView({ view = "profile", ...route }) {
  const [overview, spaces] = await Promise.all([api(""), api("/spaces")]);
  const body = await (VIEWS.get(view) ?? renderRecords)({ ...route, view, overview });
  return { view, overview, spaces, body };
}

function showView({ view, overview, spaces, body }, route) {
  const tab = ([name, title]) =>
    h("a", { href: buildLink({ view: name }), "aria-current": name === view },
      title, h("small", overview.counts[name]?.toLocaleString()));
  $("nav").replaceChildren(...Object.entries(SECTIONS).map(tab));
  $("nav [aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "center" });
  $("main").replaceChildren(body);
  $("main").scrollTop = 0;
  Object.assign($("#who").user, { value: overview.user, disabled: Boolean(session.token), hidden: Boolean(route.space) });
  const names = [...new Set([...spaces, route.space].filter(Boolean))];
  const option = (name) => h("option", { value: name }, name ? `Space: ${name}` : "User's memory");
  $("#who").space.replaceChildren(...["", ...names].map(option));
  Object.assign($("#who").space, { value: route.space ?? "", hidden: !names.length });
  $("#search").query.value = route.query ?? "";
  renderedRoute = JSON.stringify(route);
}

function askForToken(reason) {
  const token = h("input", { type: "password", required: "", "aria-label": "Token", autocomplete: "off" });
  const form = h("form.sign-in", h("h2", "Sign in"),
    h("p", reason || "Paste your token. It is kept until this page is closed or reloaded."),
    token, h("button.primary", "Sign in"));
  onSubmit(form, () => {
    session.token = token.value.trim();
    refresh();
  });
  $("main").append(form);
  token.focus();
}

function onSubmit(form, act) {
  form.onsubmit = (event) => {
    event.preventDefault();
    act(form);
  };
}

onSubmit($("#search"), (form) => navigate({ view: "search", query: form.query.value }));
onSubmit($("#who"), (form) => navigate({ user: form.user.value }));
$("#who").user.onchange = () => $("#who").requestSubmit();
$("#who").space.onchange = ({ target }) => navigate({ space: target.value });
$("#who").user.onfocus = async ({ target }) => {
  target.select();
  $("#users").replaceChildren(...(await api("/users")).map((value) => h("option", { value })));
};
$("#export").onclick = async () => {
  const href = URL.createObjectURL(await (await request("/export")).blob());
  h("a", { href, download: "memory.jsonl" }).click();
  URL.revokeObjectURL(href);
};
$("#notice").onclick = () => notify("");
addEventListener("unhandledrejection", (event) => notify(event.reason.message));
addEventListener("hashchange", renderPage);
applyQueryParameters();
renderPage();
