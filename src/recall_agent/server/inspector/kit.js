// Shared by every view: element creation, the API client, routing and dialogs.

export const $ = (selector) => document.querySelector(selector);

export const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

// The token lives in this variable alone, so a reload signs out.
export const session = { token: "" };

// The only way that elements are made. Strings become text nodes, never markup.
export function h(spec, ...children) {
  const [tag, ...classes] = spec.replace("svg:", "").split(".");
  const element = spec.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat(Infinity).filter(Boolean)) {
    if (child.constructor !== Object) element.append(child);
    else for (const [name, value] of Object.entries(child)) {
      if (name.startsWith("on")) element[name] = value;
      else element.setAttribute(name, value);
    }
  }
  return element;
}

export const getRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const buildLink = (to) => `#${buildQuery({ user: getRoute().user, space: getRoute().space, ...to })}`;
export const refresh = () => dispatchEvent(new Event("hashchange"));

export function navigate(to) {
  if (location.hash === buildLink(to)) refresh();
  else location.hash = buildLink(to);
}

function buildQuery(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value));
}

export async function request(path, { body, method = body ? "POST" : "GET", ...query } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (session.token) headers.Authorization = `Bearer ${session.token}`;
  if (!["/users", "/spaces"].includes(path)) query.space = getRoute().space;
  if (!session.token && !query.space) query.user_id = getRoute().user;
  const options = { method, headers, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(`memory${path}?${buildQuery(query)}`, options);
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(detail), { status: response.status });
}

export const api = async (...call) => (await request(...call)).json();

export function notify(text) {
  Object.assign($("#notice"), { textContent: text, hidden: !text });
}

// Resolves to whether the user confirmed.
export function confirmDialog(title, content, yes) {
  const dialog = $("dialog");
  const cancel = h("button", { type: "button", onclick: () => dialog.close("") }, "Cancel");
  const agree = h("button.primary", { value: "yes" }, yes);
  const form = h("form", { method: "dialog" }, h("h2", title), content, h("footer", cancel, agree));
  dialog.replaceChildren(form);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
