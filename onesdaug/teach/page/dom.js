// Small helpers for the document. All text goes in as text, and never as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const within = (low, value, high) => Math.max(low, Math.min(value, high));
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const isMac = /Mac|iPhone|iPad/.test(navigator.platform);

export function clock(seconds) {
  const time = new Date(1000 * seconds).toISOString().slice(11, 21);
  return seconds < 3600 ? time.slice(3) : time;
}

// A name with a hyphen, or `role`, is set as an attribute, which older browsers need.
export function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

// Show an element with this text, or hide it if there is none.
export function say(element, text) {
  element.hidden = !text;
  if (element.textContent !== (text || "")) element.textContent = text || "";
}

// Rebuild a list only when its content has changed, and keep the keyboard's place in it.
export function fill(list, content, build) {
  const key = JSON.stringify(content);
  if (list.dataset.key === key) return;
  const place = all("button, a", list).indexOf(document.activeElement);
  list.dataset.key = key;
  list.replaceChildren(...build());
  all("button, a", list)[place]?.focus();
}

// Lay an element over a region of its parent.
export function cover(element, [left, top, right, bottom]) {
  element.style.inset = [top, 1 - right, 1 - bottom, left].map((edge) => `${100 * edge}%`).join(" ");
}

let fading;
export function toast(text, isBad = false) {
  const element = $("#toast");
  element.textContent = text;
  element.classList.toggle("bad", isBad);
  clearTimeout(fading);
  fading = setTimeout(() => (element.textContent = ""), isBad ? 10000 : 4000);
}
