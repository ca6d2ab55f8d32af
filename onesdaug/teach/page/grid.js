// The grid of images, with a cursor and a selection.

import { showPicture } from "./api.js";
import { $, make, percent } from "./dom.js";

const SURE = 0.8;

export class Grid {
  images = [];
  #cards = new Map();
  #selected = new Set();
  #cursor = 0;

  constructor(element, onMove) {
    this.element = element;
    this.onMove = onMove;
  }

  // The images that a label would go to: the selection, or else the one under the cursor.
  get targets() {
    const selected = this.images.filter(({ id }) => this.#selected.has(id));
    return selected.length ? selected : this.images.slice(this.#cursor, this.#cursor + 1);
  }

  reset() {
    this.#selected.clear();
    this.#cursor = 0;
    this.show([], {});
  }

  // Make the next `show` ask for every picture again.
  forgetPictures() {
    this.#cards.clear();
  }

  show(images, { region = null, hidesGuesses = false }) {
    const hadFocus = this.element.contains(document.activeElement);
    const place = images.findIndex(({ id }) => id === this.images[this.#cursor]?.id);
    const cards = new Map();
    for (const image of images) {
      const card = this.#cards.get(image.id) ?? this.#newCard(image, region);
      cards.set(image.id, caption(card, image, hidesGuesses));
    }
    this.#cursor = place >= 0 ? place : Math.max(0, Math.min(this.#cursor, images.length - 1));
    const shown = this.element.children;
    const isSame = cards.size === shown.length && [...cards.values()].every((card, n) => card === shown[n]);
    [this.images, this.#cards] = [images, cards];
    if (!isSame) this.element.replaceChildren(...cards.values());
    this.#mark(hadFocus && !isSame);
  }

  // Go on from images that have just been dealt with.
  leave(ids) {
    this.#selected.clear();
    const next = this.images.findIndex(({ id }, n) => n >= this.#cursor && !ids.includes(id));
    this.#cursor = next < 0 ? this.#cursor : next;
    this.#mark(false);
  }

  focus() {
    this.#mark(true);
  }

  selectAll() {
    this.images.forEach(({ id }) => this.#selected.add(id));
    this.#mark(true);
  }

  // Handle a key that moves or selects, and return whether it was one.
  press(key, extend) {
    const columns = getComputedStyle(this.element).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
    if (step) this.#moveTo(Math.max(0, Math.min(this.#cursor + step, this.images.length - 1)), extend);
    else if (key === " ") this.#toggle(this.#cursor);
    else if (key === "Escape") this.#selected.clear();
    else return false;
    this.#mark(true);
    return true;
  }

  #moveTo(place, extend) {
    const range = this.images.slice(Math.min(place, this.#cursor), Math.max(place, this.#cursor) + 1);
    if (extend) range.forEach(({ id }) => this.#selected.add(id));
    this.#cursor = place;
  }

  #toggle(place) {
    const { id } = this.images[place];
    if (!this.#selected.delete(id)) this.#selected.add(id);
  }

  #newCard({ id, name }, region) {
    const picture = make("img", { alt: name, title: name, loading: "lazy", draggable: false });
    showPicture(picture, id, { region });
    const card = make("div", { role: "option" }, picture, make("p", {}, make("span", { className: "cut" }), make("b")));
    card.addEventListener("click", (event) => {
      const place = this.images.findIndex((image) => image.id === id);
      if (!event.shiftKey) this.#toggle(place);
      this.#moveTo(place, event.shiftKey);
      this.#mark(true);
    });
    return card;
  }

  #mark(takeFocus) {
    [...this.#cards].forEach(([id, card], place) => {
      const isCurrent = place === this.#cursor;
      card.classList.toggle("current", isCurrent);
      card.ariaSelected = this.#selected.has(id);
      card.tabIndex = isCurrent ? 0 : -1;
      if (isCurrent && takeFocus) card.focus();
    });
    this.onMove();
  }
}

function caption(card, { label, guess, confidence, name }, hidesGuesses) {
  const guessed = guess && !hidesGuesses;
  const differs = label && guessed && guess !== label;
  card.className = `card ${label ? "labelled" : guessed && (confidence < SURE || guess === "unknown") ? "unsure" : ""}`;
  $("span", card).textContent = label ? `✓ ${label}` : guessed ? `${guess}?` : name;
  $("b", card).textContent = differs ? `${guess}?` : !label && guessed && guess !== "unknown" ? percent(confidence) : "";
  return card;
}
