// Everything around the pictures: the headings, the classes, the notices and the accuracy.

import { $, all, counted, fill, make, percent, say } from "./dom.js";

const NEEDS_TWO = "Label pictures of two classes first. All the rest are then sorted at once.";
const STEPS = { label: "Label", review: "Review", check: "Check", finish: "Finish", camera: "Camera" };
const FINISH_TITLES = { good: "Your classifier is ready", fair: "It works, with mistakes", unchecked: "Saved, but not checked" };

// Each view's title, its hint, and what it says when it is empty.
function wording({ view, key }, state) {
  const name = state.classes.find((one) => one.key === key)?.name ?? key;
  const sorted = (text) => (state.can_sort ? text : NEEDS_TWO);
  const title = FINISH_TITLES[state.guidance.stage];
  const allDone = state.camera ? "No frame is waiting. Doubtful and new ones are kept here as they come." : "Every picture here has a label, or is kept for Check.";
  return {
    camera: [
      "What the camera sees",
      state.regions.length > 1 ? "Click a region, and then say what is in it." : "Show it a state, and press or type that state's name. Draw a region if only a part matters.",
      "",
    ],
    events: ["Events", "Correct any that is wrong. It becomes an example at once.", "There has been no event yet."],
    timeline: ["Timeline", "Drag the slider to any frame, and label it.", ""],
    label: [
      "What are these?",
      state.can_sort ? "These teach the most. Accept a guess, or choose the right class." : "Type a class for the outlined picture, or click several first.",
      state.reading.finished ? allDone : "The first pictures are being read…",
    ],
    review: ["Least sure", "Correct any wrong guess here. Choose a class to see all of it.", sorted("Nothing is left.")],
    check: [
      "How good is it?",
      "These were drawn at random before any label. They only measure, so the guesses are hidden.",
      sorted("No picture is left to check."),
    ],
    answer: [name, key === "unknown" ? "These are unlike every class. Label any that matter." : "The least sure come first.", sorted("No picture is sorted here.")],
    examples: [name, "Choose another class to correct one, or remove its label.", "No picture has this label."],
    doubts: ["Worth a look", "These examples may have the wrong label.", ""],
    skipped: ["Skipped", "They are not asked about again, but you can still label them.", "Nothing was skipped."],
    finish: [title ?? "Not ready yet", title ? `It is saved in ${state.file}. Run any of these in a terminal.` : "", ""],
  }[view];
}

function showGuidance({ guidance, camera, waiting }, { view }) {
  // A camera is never finished with, so once it has enough labels, what is left is its questions.
  const isRunning = camera && guidance.step === "finish" && view !== "finish";
  const step = isRunning ? "label" : camera && guidance.step === "label" ? "camera" : guidance.step;
  const questions = waiting ? `${counted(waiting, "frame")} could teach it more.` : "";
  say($("#guidance span"), isRunning ? `There are enough labels to go on with. ${questions}` : guidance.text);
  $("#guidance").classList.toggle("bad", guidance.stage === "alike");
  $("#guidance a").href = `#${step}`;
  say($("#guidance a"), step !== view && (!isRunning || waiting) && `Go to ${STEPS[step]}`);
  $("#guidance").hidden = view === "events";
}

function showAccuracy({ checked, right, low, high }) {
  const panel = $("#accuracy");
  $("strong", panel).textContent = `${percent(right / checked)} right, of ${counted(checked, "random picture")} (95% interval: ${percent(low)} to ${percent(high)})`;
  $("i", panel).style.insetInline = `${100 * low}% ${100 - 100 * high}%`;
  $("b", panel).style.left = percent(right / checked || 0);
}

function showNotices(state, { view }) {
  const { reading, unreadable } = state;
  $("#reading").hidden = reading.finished || Boolean(state.camera && view !== "label");
  $("#reading span").textContent = `Reading pictures: ${reading.done.toLocaleString("en")} of ${reading.total.toLocaleString("en")}. You can label meanwhile.`;
  Object.assign($("#reading progress"), { max: reading.total || 1, value: reading.done });
  const remarks = [
    state.sampled_from && `This is a random sample of the heap's ${counted(state.sampled_from, "file")}.`,
    state.videos.length && !state.regions.length && !state.can_sort && "If only a part of the picture matters, choose Regions first.",
    state.caveat,
  ];
  say($("#remarks"), remarks.filter(Boolean).join(" "));
  const isEmpty = reading.finished && !state.images && !state.camera;
  say($("#trouble"), state.failure ?? (isEmpty && `No picture in ${state.source} can be read. ${unreadable.reasons[0] ?? "Put some there."}`));
  $("#unreadable").hidden = !unreadable.count;
  $("#unreadable summary").textContent = `${counted(unreadable.count, "file")} could not be read`;
  fill($("#unreadable ul"), unreadable, () => unreadable.reasons.map((reason) => make("li", {}, reason)));
}

function showClasses(state, place, edit) {
  const entry = (title, count, view, key, detail) => {
    const link = { href: `#${view}${key ? `/${key}` : ""}`, "aria-current": key ? place.key === key : place.view === view };
    return make("a", link, make("span", {}, title), make("b", {}, count.toLocaleString("en")), detail && make("small", {}, detail));
  };
  const sorts = state.can_sort && !state.camera;
  const text = $("#search").value.trim().toLowerCase();
  const shown = state.classes.filter(({ name }) => name.toLowerCase().includes(text));
  $("#search").hidden = state.classes.length < 10 && !text;
  $("#no-classes").hidden = state.classes.length > 0;
  fill($("#classes"), [shown, sorts, place], () =>
    shown.map((one) =>
      make(
        "li",
        {},
        entry(one.name, sorts ? one.sorted : "", sorts ? "answer" : "examples", one.key, counted(one.examples, "example")),
        make("button", { className: "quiet", "aria-label": `Edit ${one.name}`, onclick: () => edit(one) }, "Edit"),
      ),
    ),
  );
  const others = [
    sorts && ["unknown", state.unknown, "answer", "unknown"],
    state.doubts.length && ["Worth a look", state.doubts.length, "doubts"],
    state.skipped && ["Skipped", state.skipped, "skipped"],
  ].filter(Boolean);
  fill($("#others"), [others, place], () => others.map((one) => make("li", {}, entry(...one))));
  const names = state.classes.map((one) => one.name);
  fill($("#names"), names, () => names.map((value) => make("option", { value })));
}

function showSteps(state, { view, key }) {
  const steps = state.camera ? ["camera", "events", "label", "finish"] : ["label", state.videos.length && "timeline", "review", "check", "finish"];
  for (const link of all("nav a")) {
    const step = link.hash.slice(1);
    link.hidden = !steps.includes(step);
    link.setAttribute("aria-current", step === (steps.includes(view) ? view : "review"));
  }
  $("#switch").hidden = Boolean(state.camera) || !state.classes.some((one) => one.key === key);
  for (const link of all("#switch a")) {
    link.href = `#${link.dataset.view}/${key}`;
    link.setAttribute("aria-current", link.dataset.view === view);
  }
  fill($("#pages"), state.pages, () => (state.pages.length > 1 ? state.pages : []).map(({ name, path }) => make("a", { href: path, "aria-current": path === location.pathname }, name)));
  for (const kind of ["undo", "redo"]) Object.assign($(`#${kind}`), { disabled: !state[kind], title: state[kind] ?? "" });
  $("#region-open").disabled = state.has_fixed_regions || !(state.images || state.camera);
}

export function showPanels(state, place, listing, edit) {
  const [title, hint, empty] = wording(place, state);
  const { view } = place;
  $("#source").textContent = state.source;
  say($("#title"), title);
  say($("#hint"), hint);
  say($("#empty"), !listing.images.length && (state.images || state.camera || !state.reading.finished) && empty);
  $("#accuracy").hidden = !(state.accuracy.checked && state.can_sort && ["check", "finish"].includes(view));
  $("#doubts").hidden = view !== "doubts" || !state.doubts.length;
  fill($("#doubts"), state.doubts, () => state.doubts.map((text) => make("li", {}, text)));
  $("#finish").hidden = !(view === "finish" && state.can_sort);
  for (const panel of all("[data-command]")) {
    panel.hidden = !state.commands[panel.dataset.command];
    say($("code", panel), state.commands[panel.dataset.command]);
  }
  const [previous, pages, next] = $("#pager").children;
  $("#pager").hidden = listing.pages < 2;
  pages.textContent = `Page ${place.page + 1} of ${listing.pages}`;
  [previous.disabled, next.disabled] = [place.page === 0, place.page + 1 >= listing.pages];
  showSteps(state, place);
  showGuidance(state, place);
  showAccuracy(state.accuracy);
  showNotices(state, place);
  showClasses(state, place, edit);
}
