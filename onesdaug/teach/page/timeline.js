// A video's answers along its length, with a slider that brings any frame onto the stage.

import { call } from "./api.js";
import { $, clock, fill, make, say, toast } from "./dom.js";
import { colourOf } from "./stage.js";

const FINE_SECONDS = 0.1;

export class Timeline {
  state = null;
  #marks = [];
  #times = [];
  #isLoading = false;
  #isStale = false;

  constructor(element, stage, onVideo) {
    this.element = element;
    this.stage = stage;
    this.slider = $("input", element);
    this.chooser = $("select", element);
    this.slider.oninput = () => this.#show();
    this.chooser.onchange = () => {
      this.slider.value = 0;
      onVideo();
    };
  }

  // Return the token of the frame at a share of the video's length.
  shotAt(share) {
    return this.#token(this.#times[Math.round(share * (this.#times.length - 1))] ?? 0);
  }

  async load(state) {
    fill(this.chooser, state.videos, () => state.videos.map((name, value) => make("option", { value }, name)));
    this.chooser.hidden = state.videos.length < 2;
    [this.#marks, this.state] = [await call(`timeline?video=${this.chooser.value || 0}`), state];
    this.#times = [...new Set(this.#marks.map(({ seconds }) => seconds))];
    this.slider.max = this.#times.at(-1) ?? 0;
  }

  async refresh(state) {
    await this.load(state);
    const gap = this.slider.max / (this.#times.length - 1);
    const thinned = `The answers are for one frame in every ${gap.toFixed(0)} seconds. Any frame can be labelled.`;
    say($("p", this.element), state.reading.finished && gap > 1 && thinned);
    fill($("ul", this.element), state.classes, () =>
      state.classes.filter((one) => one.sorted).map(({ key, name }) => {
        const swatch = make("i");
        swatch.style.background = colourOf(key, state.classes);
        return make("li", {}, swatch, name);
      }),
    );
    await this.#show();
  }

  // Left and right go to the next frame that has an answer. With Shift, they take a small step.
  press(key, isFine) {
    const [way, now] = [{ ArrowLeft: -1, ArrowRight: 1 }[key], Number(this.slider.value)];
    if (!way) return false;
    const next = way > 0 ? this.#times.find((time) => time > now) : this.#times.filter((time) => time < now).pop();
    this.slider.value = isFine ? now + way * FINE_SECONDS : (next ?? now);
    this.#show();
    return true;
  }

  // Draw the answers of the chosen region, with a tick under each frame that has a label.
  draw() {
    if (!this.state) return;
    const canvas = $("canvas", this.element);
    const context = canvas.getContext("2d");
    const marks = this.#of(this.stage.targets[0] ?? this.state.regions[0] ?? {});
    const place = (seconds) => Math.floor((canvas.width - 4) * (seconds / (this.slider.max || 1)));
    context.clearRect(0, 0, canvas.width, canvas.height);
    for (const { seconds, answer, labelled } of marks) {
      context.fillStyle = colourOf(answer, this.state.classes);
      context.fillRect(place(seconds), 0, canvas.width, 20);
      if (labelled) context.fillRect(place(seconds), 22, 4, 8);
    }
  }

  #of({ edges = null }) {
    return this.#marks.filter((mark) => !mark.edges || `${mark.edges}` === `${edges}`);
  }

  #token(seconds) {
    return `video-${this.chooser.value || 0}-${Math.round(1000 * seconds)}`;
  }

  // One frame is fetched at a time, however fast the slider moves.
  async #show() {
    say($("output", this.element), clock(Number(this.slider.value)));
    this.#isStale = true;
    if (this.#isLoading || !this.#times.length) return;
    this.#isLoading = true;
    while (this.#isStale && !this.element.hidden) {
      const shown = this.slider.value;
      this.#isStale = false;
      const regions = (this.state.regions.length ? this.state.regions : [{ name: "" }]).map((region) => {
        const earlier = this.#of(region).filter(({ seconds }) => seconds <= Number(shown));
        return { ...region, guess: earlier.pop()?.answer };
      });
      await this.stage.show(this.#token(shown), regions, this.state.classes).catch(({ message }) => toast(message, true));
    }
    this.#isLoading = false;
  }
}
