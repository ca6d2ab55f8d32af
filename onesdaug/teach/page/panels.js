// Everything around the grid: the headings, the classes, the progress and the accuracy.

import { $, all, counted, fill, make, percent, say } from "./dom.js";

const ENOUGH_CHECKS = 20;
const NEEDS_TWO = "Label images of two classes first. The whole heap is then sorted at once.";

// Each view's title, its hint, and what it says when it is empty.
function wording({ view, name }, state) {
  const labels = state.classes.reduce((sum, one) => sum + one.examples, 0);
  const next = labels >= 4 * state.classes.length ? " When most guesses are right, go to Check." : "";
  const sorted = (text) => (state.ready ? text : NEEDS_TWO);
  return {
    ask: [
      "What are these?",
      state.ready
        ? `These teach the most. Accept a guess, or choose the right class.${next}`
        : "These are typical of your heap. Type a class for the outlined one, or click several first.",
      state.reading.finished ? "Every image has been labelled or skipped." : "The first images are being read…",
    ],
    unsure: ["Least sure", "Correct any wrong guess here. Choose a class to see all of it.", sorted("Nothing is left.")],
    check: [
      "How good is it?",
      "Label these random images. They only measure the classifier, so its guesses are hidden.",
      sorted("No image is left to check."),
    ],
    answer: [
      name,
      name === "unknown" ? "These are unlike every class. Label any that matter." : "The least sure come first.",
      sorted("No image is sorted here."),
    ],
    examples: [name, "Choose another class to correct one. Skip removes its label.", "No image of this heap has this label."],
    doubts: ["Worth a look", "These examples may have the wrong label.", ""],
    skipped: ["Skipped", "They are not asked about again, but you can still label them.", "Nothing was skipped."],
    finish: [
      state.ready ? "Your classifier is ready" : "Not ready yet",
      state.ready ? `It is saved in ${state.file}. Run any of these in a terminal.` : NEEDS_TWO,
      "",
    ],
  }[view];
}

function verdict({ checked, low, high }) {
  if (checked < ENOUGH_CHECKS) return `Check at least ${ENOUGH_CHECKS - checked} more for a first estimate.`;
  if (low >= 0.8) return "You can stop here if that is good enough.";
  if (high < 0.9) return "More labels should help. Go back to Label, and this figure will follow.";
  return "Check more images to narrow the range, or label more to raise it.";
}

function showAccuracy(accuracy) {
  const { checked, right, low, high } = accuracy;
  const panel = $("#accuracy");
  $("strong", panel).textContent = checked
    ? `${percent(right / checked)} right, of ${counted(checked, "random image")} (95% interval: ${percent(low)} to ${percent(high)})`
    : "The accuracy has not been checked";
  $(".interval", panel).hidden = !checked;
  $("i", panel).style.insetInline = `${100 * low}% ${100 - 100 * high}%`;
  $("b", panel).style.left = percent(right / checked || 0);
  $("p", panel).textContent = verdict(accuracy);
}

function showNotices(state) {
  const { reading, unreadable } = state;
  $("#reading").hidden = reading.finished;
  $("#reading span").textContent = `Reading images: ${reading.done.toLocaleString("en")} of ${reading.total.toLocaleString("en")}. You can label meanwhile.`;
  Object.assign($("#reading progress"), { max: reading.total || 1, value: reading.done });
  const remarks = [
    state.sampled_from && `This is a random ${counted(reading.total, "image")} of the heap's ${state.sampled_from.toLocaleString("en")}.`,
    state.has_video && !state.region && !state.ready && "If only a part of the picture matters, choose Region first.",
    state.caveat,
  ];
  say($("#remarks"), remarks.filter(Boolean).join(" "));
  $("#unreadable").hidden = !unreadable.count;
  $("#unreadable summary").textContent = `${counted(unreadable.count, "file")} could not be read`;
  fill($("#unreadable ul"), unreadable, () => unreadable.reasons.map((reason) => make("li", {}, reason)));
}

function showClasses(state, place, { go, edit, label }) {
  const entry = (title, count, view, name, detail) => {
    const ariaCurrent = name ? place.name === name : place.view === view;
    const parts = [make("span", { className: "cut", title }, title), make("b", {}, count.toLocaleString("en"))];
    return make("button", { ariaCurrent, onclick: () => go(view, name) }, ...parts, ...(detail ? [make("small", {}, detail)] : []));
  };
  $("#no-classes").hidden = state.classes.length > 0;
  fill($("#classes"), [state.classes, state.ready, place], () =>
    state.classes.map((one) =>
      make(
        "li",
        {},
        entry(one.name, state.ready ? one.answers : "", state.ready ? "answer" : "examples", one.name, counted(one.examples, "example")),
        make("button", { className: "quiet", ariaLabel: `Edit ${one.name}`, onclick: () => edit(one) }, "Edit"),
      ),
    ),
  );
  const others = [
    state.ready && ["unknown", state.unknown, "answer", "unknown"],
    state.doubts.length && ["Worth a look", state.doubts.length, "doubts"],
    state.skipped && ["Skipped", state.skipped, "skipped"],
  ].filter(Boolean);
  fill($("#others"), [others, place], () => others.map((one) => make("li", {}, entry(...one))));
  const names = state.classes.map((one) => one.name);
  fill($("#names"), names, () => names.map((value) => make("option", { value })));
  fill($("#chips"), names, () =>
    names.map((name, n) =>
      make(
        "button",
        { ariaLabel: `Label as ${name}`, onclick: () => label(name) },
        ...(n < 9 ? [make("kbd", {}, n + 1)] : []),
        make("span", { className: "cut" }, name),
      ),
    ),
  );
}

export function showPanels(state, place, listing, actions) {
  const [title, hint, empty] = wording(place, state);
  const { view } = place;
  const step = ["ask", "check", "finish"].includes(view) ? view : "unsure";
  $("#source").textContent = state.source;
  say($("#title"), title);
  say($("#hint"), hint);
  say($("#empty"), !listing.images.length && (state.reading.finished && !state.images ? "No image here can be read." : empty));
  all("nav button").forEach((button) => (button.ariaCurrent = button.dataset.view === step));
  all("#switch button").forEach((button) => (button.ariaCurrent = button.dataset.view === view));
  $("#switch").hidden = !state.classes.some((one) => one.name === place.name);
  $("#region-open").disabled = !state.first;
  $("#accuracy").hidden = !(state.ready && ["check", "finish"].includes(view));
  $("#doubts").hidden = view !== "doubts" || !state.doubts.length;
  fill($("#doubts"), state.doubts, () => state.doubts.map((text) => make("li", {}, text)));
  $("#finish").hidden = !(view === "finish" && state.ready);
  all("[data-command]").forEach((panel) => say($("code", panel), state.commands[panel.dataset.command]));
  const [previous, pages, next] = $("#pager").children;
  $("#pager").hidden = listing.pages < 2;
  pages.textContent = `Page ${place.page + 1} of ${listing.pages}`;
  [previous.disabled, next.disabled] = [place.page === 0, place.page + 1 >= listing.pages];
  showAccuracy(state.accuracy);
  showNotices(state);
  showClasses(state, place, actions);
}
