// Small helpers for the document. All text goes in as text, and never as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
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
  const place = all("button", list).indexOf(document.activeElement);
  list.dataset.key = key;
  list.replaceChildren(...build());
  all("button", list)[place]?.focus();
}

let fading;
export function toast(text, isBad = false) {
  const element = $("#toast");
  element.textContent = text;
  element.classList.toggle("bad", isBad);
  clearTimeout(fading);
  fading = setTimeout(() => (element.textContent = ""), isBad ? 8000 : 2000);
}
