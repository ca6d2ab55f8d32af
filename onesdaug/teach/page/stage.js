// One whole frame with its regions, which can be chosen and labelled: a camera's, or a video's.

import { pictureOf, showPicture } from "./api.js";
import { $, cover, make, percent, say, within } from "./dom.js";

const WHOLE = [0, 0, 1, 1];
const MOST_NAMED = 8; // With more regions, a box has room only for its answer.

// Return a colour for a class. `unknown` and no answer are grey.
export function colourOf(key, classes) {
  const place = classes.findIndex((one) => one.key === key);
  return place < 0 ? "#6b7280" : `hsl(${(215 + 137.5 * place) % 360} 65% 38%)`;
}

export class Stage {
  changedAt = 0;
  // When the answer for a chosen region last changed.
  guessedAt = 0;
  shot = "";
  // Each has a name, edges, a guess, and perhaps a confidence, likeliest classes and an example.
  regions = [];
  classes = [];
  #selected = new Map();
  #boxes = [];

  constructor(element, { onMove }) {
    this.element = element;
    this.onMove = onMove;
  }

  get targets() {
    const chosen = this.regions.filter(({ name }) => this.regions.length === 1 || this.#selected.has(name));
    // The likeliest classes stay as they were at the choice, so that no button moves under the hand.
    const target = ({ name, edges, guess }) => ({ id: `${name}`, shot: this.shot, edges, guess, likeliest: this.#selected.get(name) });
    return this.shot ? chosen.map(target) : [];
  }

  reset() {
    [this.shot, this.regions] = ["", []];
    this.element.hidden = true;
  }

  // Show a frame. Only once it is on the screen does a label go to it.
  async show(shot, regions, classes) {
    const picture = $("img", this.element);
    if (shot && shot !== this.shot && !(await showPicture(picture, pictureOf({ shot }, { large: true })))) return;
    const guesses = () => `${this.targets.map(({ guess }) => guess)}`;
    const before = guesses();
    [this.shot, this.regions, this.classes] = [shot, regions, classes];
    if (guesses() !== before) this.guessedAt = performance.now();
    this.element.hidden = !picture.src;
    this.element.classList.toggle("stale", !shot);
    this.#draw(false);
  }

  leave() {
    this.changedAt = performance.now();
  }

  release() {}

  focus() {
    this.element.focus({ preventScroll: true });
  }

  selectAll() {
    this.regions.forEach(({ name, likeliest }) => this.#selected.set(name, likeliest));
    this.#draw(true);
  }

  press(key, extend) {
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[key];
    if (key === "Escape") this.#selected.clear();
    else if (!step || !this.regions.length) return false;
    else {
      const last = this.regions.findIndex(({ name }) => name === [...this.#selected.keys()].pop());
      this.#choose(within(0, last + step, this.regions.length - 1), extend);
    }
    this.#draw(true);
    return true;
  }

  #choose(place, extend) {
    const { name, likeliest } = this.regions[place];
    if (!extend) this.#selected.clear();
    if (!this.#selected.delete(name)) this.#selected.set(name, likeliest);
  }

  #draw(isByUser) {
    while (this.#boxes.length > this.regions.length) this.#boxes.pop().remove();
    while (this.#boxes.length < this.regions.length) {
      const place = this.#boxes.length;
      const onclick = (event) => {
        this.#choose(place, event.shiftKey || event.ctrlKey || event.metaKey);
        this.#draw(true);
      };
      this.#boxes.push(this.element.appendChild(make("div", { className: "box", role: "option", onclick }, make("span"))));
    }
    const chosen = new Set(this.targets.map(({ id }) => id));
    this.regions.forEach((region, place) => {
      const box = this.#boxes[place];
      cover(box, region.edges ?? WHOLE);
      box.style.setProperty("--colour", colourOf(region.guess, this.classes));
      box.setAttribute("aria-selected", this.regions.length > 1 && chosen.has(`${region.name}`));
      box.title = this.#described(region);
      say($("span", box), this.regions.length > MOST_NAMED && region.guess ? this.#described({ ...region, name: "" }) : box.title);
    });
    this.#explain(this.regions.find(({ name }) => chosen.size === 1 && chosen.has(`${name}`)));
    this.onMove(isByUser);
  }

  #described({ name, guess, confidence }) {
    const answer = this.classes.find(({ key }) => key === guess)?.name ?? guess;
    return [name, [answer, confidence && percent(confidence)].filter(Boolean).join(" ")].filter(Boolean).join(": ");
  }

  // Show the chosen region's answer, beside the example that best supports it.
  #explain(region) {
    const [panel, picture] = [$("#why"), $("#why img")];
    panel.hidden = !region?.guess;
    if (panel.hidden) return;
    say($("strong", panel), this.#described(region));
    const reason = region.guess === "unknown" ? "It is unlike every example. This is the nearest." : "It looks most like this example.";
    say($("p", panel), region.example && reason);
    picture.hidden = !region.example;
    const path = pictureOf({ id: region.example });
    if (region.example && picture.dataset.path !== path) showPicture(picture, path).catch(() => picture.removeAttribute("src"));
  }
}
