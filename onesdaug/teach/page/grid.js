// The grid of pictures, with a cursor and a selection.

import { pictureOf, showPicture } from "./api.js";
import { $, clock, make, percent, say, within } from "./dom.js";

const SURE = 0.8;

export class Grid {
  images = [];
  // When the targets, or their guesses, last changed by no act of the user's own choosing.
  changedAt = 0;
  #cards = new Map();
  #selected = new Set();
  #leaving = new Set();
  #cursor = 0;
  #sighted = new IntersectionObserver((entries) => entries.forEach((one) => one.isIntersecting && this.#load(one.target)), {
    root: $("main"),
    rootMargin: "400px",
  });

  constructor(element, { onMove, onWrong }) {
    this.element = element;
    this.onMove = onMove;
    this.onWrong = onWrong;
  }

  // The pictures that a label would go to: the selection, or else the one under the cursor.
  get targets() {
    const selected = this.images.filter(({ id }) => this.#selected.has(id));
    const chosen = selected.length ? selected : this.images.slice(this.#cursor, this.#cursor + 1);
    return chosen.filter(({ id }) => !this.#leaving.has(id));
  }

  reset() {
    this.#selected.clear();
    this.#cursor = 0;
    this.element.classList.remove("enlarged");
    this.show([], {});
  }

  // Make the next `show` ask for every picture again.
  forgetPictures() {
    this.#cards.clear();
  }

  show(images, { names = new Map(), hidesGuesses = false, goTo = null }) {
    const hadFocus = this.element.contains(document.activeElement);
    const gist = () => JSON.stringify(this.targets.map(({ id, guess }) => [id, guess]));
    const [before, current] = [gist(), goTo ?? this.images[this.#cursor]?.id];
    const cards = new Map(images.map((image) => [image.id, this.#cards.get(image.id) ?? this.#newCard(image)]));
    images.forEach((image) => caption(cards.get(image.id), image, names, hidesGuesses));
    const place = images.findIndex(({ id }) => id === current);
    this.#cursor = place >= 0 ? place : within(0, this.#cursor, images.length - 1);
    const shown = this.element.children;
    const isSame = cards.size === shown.length && [...cards.values()].every((card, n) => card === shown[n]);
    [this.images, this.#cards] = [images, cards];
    if (goTo) this.#selected.clear();
    if (!isSame) this.element.replaceChildren(...cards.values());
    if (gist() !== before) this.changedAt = performance.now();
    this.#mark(hadFocus && !isSame);
  }

  // Go on from pictures whose action is on its way, and take no other action on them until `release`.
  leave(targets) {
    targets.forEach(({ id }) => this.#leaving.add(id));
    this.#selected.clear();
    const open = this.images.map((_, n) => n).filter((n) => !this.#leaving.has(this.images[n].id));
    this.#cursor = open.find((n) => n >= this.#cursor) ?? this.#cursor;
    this.changedAt = performance.now();
    this.#mark(true);
  }

  release(targets, { returns }) {
    targets.forEach(({ id }) => this.#leaving.delete(id));
    const place = this.images.findIndex(({ id }) => id === targets[0].id);
    if (returns && place >= 0) {
      [this.#cursor, this.changedAt] = [place, performance.now()];
      if (targets.length > 1) targets.forEach(({ id }) => this.#selected.add(id));
    }
    this.#mark(false);
  }

  focus() {
    this.#mark(true);
  }

  selectAll() {
    if (!this.isEnlarged) this.images.forEach(({ id }) => this.#selected.add(id));
    this.#mark(true);
  }

  get isEnlarged() {
    return this.element.classList.contains("enlarged");
  }

  // Show only the picture under the cursor, or all of them again. Every key works as before.
  toggleSize() {
    this.#selected.clear();
    this.element.classList.toggle("enlarged");
    this.#mark(true);
  }

  // Handle a key that moves or selects, and return whether it was one.
  press(key, extend) {
    if (!this.images.length) return false;
    const columns = getComputedStyle(this.element).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
    if (step) this.#moveTo(within(0, this.#cursor + step, this.images.length - 1), extend);
    else if (key === " ") this.#toggle(this.#cursor);
    else if (key === "Escape" && this.isEnlarged) this.toggleSize();
    else if (key === "Escape") this.#selected.clear();
    else return false;
    this.#mark(true, true);
    return true;
  }

  #moveTo(place, extend) {
    const range = this.images.slice(Math.min(place, this.#cursor), Math.max(place, this.#cursor) + 1);
    if (extend && !this.isEnlarged) range.forEach(({ id }) => this.#selected.add(id));
    this.#cursor = place;
  }

  #toggle(place) {
    const { id } = this.images[place];
    if (!this.#selected.delete(id) && !this.isEnlarged) this.#selected.add(id);
  }

  #newCard(image) {
    const text = make("p", {}, make("span"), make("b"), make("small"));
    const wrong = image.event && make("button", { className: "wrong", tabIndex: -1 }, "That is wrong");
    const card = make("div", { role: "option", image }, make("img", { alt: image.name ?? "", draggable: false }), text, wrong);
    card.addEventListener("click", (event) => {
      const place = this.images.findIndex(({ id }) => id === image.id);
      if (event.target === wrong) this.#selected.clear();
      else if (!event.shiftKey) this.#toggle(place);
      this.#moveTo(place, event.shiftKey);
      this.#mark(true, true);
      if (event.target === wrong && event.detail < 2) this.onWrong();
    });
    this.#sighted.observe(card);
    return card;
  }

  #load(card, large = false) {
    this.#sighted.unobserve(card);
    const [picture, path] = [$("img", card), pictureOf(card.image, { large })];
    if (picture.dataset.path === path || (picture.dataset.path && !large)) return;
    showPicture(picture, path).catch(({ status }) => {
      picture.alt = status ? "Its picture is lost" : "The picture did not come";
    });
  }

  #mark(takeFocus, isByUser = false) {
    [...this.#cards].forEach(([id, card], place) => {
      const isCurrent = place === this.#cursor;
      card.classList.toggle("current", isCurrent);
      card.classList.toggle("leaving", this.#leaving.has(id));
      card.setAttribute("aria-selected", this.#selected.has(id));
      card.tabIndex = isCurrent ? 0 : -1;
      if (isCurrent && this.isEnlarged) this.#load(card, true);
      if (isCurrent && takeFocus) card.focus();
    });
    this.element.classList.toggle("selecting", this.images.some(({ id }) => this.#selected.has(id)));
    this.onMove(isByUser);
  }
}

function caption(card, { label, guess, confidence, name, lost, event }, names, hidesGuesses) {
  const guessed = event?.label ?? (guess && !hidesGuesses && (names.get(guess) ?? guess));
  const isUnsure = guessed && (confidence < SURE || guessed === "unknown");
  card.className = `card ${label ? "labelled" : isUnsure ? "unsure" : ""}`;
  $("span", card).textContent = label ? `✓ ${names.get(label)}` : guessed ? `${guessed}${event ? "" : "?"}` : "No label";
  $("b", card).textContent = !label && guessed && guessed !== "unknown" ? percent(confidence) : "";
  const time = event && (event.time ? new Date(event.time).toLocaleString() : clock(event.seconds));
  const frame = /#t=([\d.]+)/.exec(name ?? "");
  const details = [
    label && guessed && guess !== label && `${event ? "It said" : "It would say"} ${guessed}`,
    lost && "Its picture is lost",
    event ? [name, time].filter(Boolean).join(", ") : frame && `At ${clock(Number(frame[1]))}`,
  ];
  say($("small", card), details.filter(Boolean).join(". "));
  card.title = name ?? "";
}
