// Choosing a class: a button for each of the likeliest, and a box that finds or makes any other.

import { $, fill, make, within } from "./dom.js";

const MOST_BUTTONS = 8;
const MOST_FOUND = 7;
const plain = (name) => name.normalize("NFC").toLowerCase().split(/\s+/).filter(Boolean).join(" ");

export class Chooser {
  #classes = [];
  #options = [];
  #highlighted = -1;

  // `onChoose` is given `{key}` or `{name}`, and returns whether it took the choice.
  constructor({ onChoose, onStart, onEnd }) {
    this.onChoose = onChoose;
    this.onEnd = onEnd;
    this.box = $("#name");
    this.list = $("#found");
    this.box.oninput = () => {
      if (this.list.hidden) onStart();
      this.#search();
    };
    this.box.onkeydown = (event) => this.#press(event);
    $("#naming").onsubmit = (event) => {
      event.preventDefault();
      this.#submit();
    };
  }

  get isTyping() {
    return Boolean(this.box.value);
  }

  // With few classes, each button keeps its place. With many, the likeliest come first.
  show(classes, target, showsGuess) {
    this.#classes = classes;
    const likeliest = (showsGuess ? (target?.likeliest ?? []) : []).map((key) => classes.find((one) => one.key === key));
    const many = likeliest.length ? likeliest.filter(Boolean) : classes.slice(0, MOST_BUTTONS);
    const offered = (classes.length > MOST_BUTTONS ? many : classes).map(({ key, name }) => ({ key, name }));
    const button = ({ key, name }) =>
      make("button", { "aria-label": `Label as ${name}`, onclick: (event) => event.detail < 2 && this.#choose({ key }, false) }, name);
    fill($("#chips"), offered, () => offered.map(button));
    this.box.placeholder = classes.length ? "Type to find or add a class" : "Type the first class";
  }

  clear() {
    this.box.value = "";
    this.#search();
  }

  // Only an exact name, or one that is like no other, is ready for Enter. Anything else is a choice.
  #search() {
    const text = plain(this.box.value);
    const rank = ({ name }) => (plain(name) === text ? 0 : plain(name).startsWith(text) ? 1 : 2);
    const found = this.#classes.filter(({ name }) => plain(name).includes(text)).sort((a, b) => rank(a) - rank(b));
    const isExact = found.length > 0 && rank(found[0]) === 0;
    this.#options = text ? [...found.slice(0, MOST_FOUND), ...(isExact ? [] : [{ name: this.box.value.trim() }])] : [];
    this.#highlight(isExact || !found.length ? 0 : -1);
  }

  #highlight(place) {
    this.#highlighted = place;
    this.list.hidden = !this.#options.length;
    this.box.setAttribute("aria-expanded", !this.list.hidden);
    this.list.replaceChildren(
      ...this.#options.map((option, n) =>
        make(
          "li",
          { role: "option", className: option.key ? "" : "new", "aria-selected": n === place, onclick: () => this.#choose(option, true) },
          option.key ? option.name : `New class “${option.name}”`,
        ),
      ),
    );
  }

  #press(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing) return;
    if (event.key === "Escape") {
      this.clear();
      this.onEnd();
    } else if (step && this.#options.length) {
      const from = this.#highlighted < 0 && step < 0 ? this.#options.length : this.#highlighted;
      this.#highlight(within(0, from + step, this.#options.length - 1));
      event.preventDefault();
    } else if (event.key === "Enter" && event.repeat) event.preventDefault();
  }

  #submit() {
    if (this.#options.length && this.#highlighted >= 0) return this.#choose(this.#options[this.#highlighted], true);
    if (this.#options.length) this.#highlight(0);
    this.box.focus();
  }

  #choose({ key, name = undefined }, isTyped) {
    if (!this.onChoose(key ? { key } : { name }, isTyped)) return;
    this.clear();
    this.onEnd();
  }
}
