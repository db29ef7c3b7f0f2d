// The player: its modes, its words and its controls.

const MODES = {
  ring: [
    "Ring all-reduce",
    ["all_reduce"],
    "Each rank talks only to its neighbour, and every link is busy in every step. No algorithm sends fewer bytes, but the steps grow in number with the ranks.",
  ],
  tree: [
    "Tree all-reduce",
    ["tree"],
    "Sums climb a tree and the total comes back down, so the steps grow only with the logarithm of the ranks. Two trees carry half the data each, and a leaf of one works inside the other. Chunks follow each other one step apart.",
  ],
  five: [
    "Five collectives",
    ["broadcast", "reduce", "all_reduce", "all_gather", "reduce_scatter"],
    "The same ring, put to five uses. An all-reduce is a reduce-scatter and then an all-gather. A reduce is a reduce-scatter and then a gather, and a broadcast is a scatter and then an all-gather.",
  ],
};
const PURPOSES = {
  broadcast: "Everyone gets rank 0's buffer.",
  reduce: "Rank 0 gets the sum.",
  all_reduce: "Everyone gets the sum.",
  all_gather: "Everyone gets each rank's own chunk.",
  reduce_scatter: "Each rank gets one chunk of the sum.",
};
const BEAT = 1500;

function narrate(mode, scripts, step, last) {
  const [{ steps, given }] = scripts;
  const [adding, copying] = [1, 0].map((adds) => steps[step - 1]?.some((move) => move[3] === adds));
  if (!step) {
    return [
      "Start. ",
      mode === "five"
        ? "Each collective has its input. Empty cells hold nothing yet."
        : `Each of the ${given.length} ranks has its own numbers, cut into ${given[0].length} chunks.`,
    ];
  }
  const title = `Step ${step} of ${last}. `;
  if (mode === "five") {
    const ended = MODES.five[1].filter((_, index) => step >= scripts[index].steps.length).map(words);
    return [
      title,
      step === last
        ? "All five have ended. Faded cells are no part of a result."
        : ended.length
          ? `Ended: ${ended.join(", ")}.`
          : "Sums grow as they go round; copies only spread.",
    ];
  }
  const busiest = most(range(given.length).map((rank) => steps.flat().filter(([source]) => source === rank).length));
  const total = ` Now all ranks hold the same sums. The busiest sent ${digits(busiest / given[0].length)} times its buffer.`;
  const deed =
    mode === "ring"
      ? adding
        ? "Reduce-scatter: each rank passes a chunk to the next, which adds it to its own." +
          (2 * step === last ? " Now each rank has one finished chunk." : "")
        : "All-gather: each rank passes on a finished chunk, and the next keeps a copy."
      : [adding && "Children send sums up, and parents add them.", copying && "Finished chunks come down as copies."]
          .filter(Boolean)
          .join(" ");
  return [title, deed + (step === last ? total : "")];
}

function drawPlayer(data) {
  let [mode, step, timer] = ["ring", 0, null];
  const scripts = () => MODES[mode][1].map((name) => data[ranks.value][name]);
  const last = () => most(scripts().map((script) => script.steps.length));

  function go(wanted) {
    const onwards = wanted === step + 1 && wanted <= last();
    step = Math.max(0, Math.min(wanted, last()));
    Object.assign(position, { max: last(), value: step });
    const [all, names, stage] = [scripts(), MODES[mode][1], byId("stage")];
    const tables = all.map((script, index) => drawBuffers(names[index], script, step, mode === "five"));
    fill(stage, { class: mode === "five" ? "five" : "one", style: `--least:${70 + cellWidth(ranks.value) * ranks.value}px` });
    show(
      stage,
      mode === "five"
        ? names.map((name, index) =>
            html(
              "div",
              { style: "min-width:0" },
              html("h3", {}, words(name)),
              html("p", { class: "note" }, PURPOSES[name]),
              tables[index],
              drawSenders(all[index], all[index].steps[step - 1] ?? []),
            ),
          )
        : [(mode === "ring" ? drawRing : drawTrees)(all[0], all[0].steps[step - 1] ?? []), tables],
    );
    const [title, text] = narrate(mode, all, step, last());
    show(byId("narration"), html("b", {}, title), text);
    if (onwards && !matchMedia("(prefers-reduced-motion: reduce)").matches) {
      tables.forEach((table, index) => fly(table, all[index], step));
    }
    if (step === last()) pause();
  }

  function pause() {
    clearInterval(timer);
    [timer, play.textContent] = [null, "Play"];
  }

  function toggle() {
    if (timer) return pause();
    [timer, play.textContent] = [setInterval(() => go(step + 1), BEAT), "Pause"];
    go(step === last() ? 0 : step + 1);
  }

  function jump(wanted) {
    pause();
    go(wanted);
  }

  function resize(change) {
    ranks.selectedIndex = Math.max(0, Math.min(ranks.selectedIndex + change, ranks.length - 1));
    jump(0);
  }

  const play = html("button", { id: "play", onclick: toggle }, "Play");
  const position = html("input", {
    id: "position",
    type: "range",
    min: 0,
    "aria-label": "Step",
    oninput: () => jump(+position.value),
  });
  const ranks = html(
    "select",
    {
      id: "ranks",
      "aria-label": "Ranks",
      onchange: () => jump(0),
      onpointerdown: () => ranks.addEventListener("change", () => ranks.blur(), { once: true }),
    },
    Object.keys(data).map((count) => html("option", { value: count }, `${count} ranks`)),
  );
  const modes = choices(Object.fromEntries(Object.entries(MODES).map(([key, [title]]) => [key, title])), (chosen) => {
    mode = chosen;
    byId("player-about").textContent = MODES[mode][2];
    jump(0);
  });
  show(byId("player-modes"), modes.buttons);
  show(
    byId("player-controls"),
    play,
    html("button", { id: "back", onclick: () => jump(step - 1) }, "Back"),
    html("button", { id: "next", onclick: () => jump(step + 1) }, "Step"),
    position,
    ranks,
  );
  byId("player-legend").replaceWith(
    legend([
      ["added on arrival", colour("orange")],
      ["copied", colour("blue")],
      ["finished", colour("done")],
      [
        "a cell's stripe: the ranks that are in its value",
        `linear-gradient(90deg,${range(3).map((rank) => `${hue(rank)} 0 ${34 * rank + 34}%`)})`,
      ],
    ]),
  );
  ranks.value = 4;
  modes.choose("ring");

  const keys = {
    ArrowRight: () => jump(step + 1),
    ArrowLeft: () => jump(step - 1),
    Home: () => jump(0),
    End: () => jump(last()),
    " ": toggle,
    "+": () => resize(1),
    "=": () => resize(1),
    "-": () => resize(-1),
    ...Object.fromEntries(Object.keys(MODES).map((key, index) => [index + 1, () => modes.choose(key)])),
  };
  // A control that was clicked gives up the focus, so that Space goes on meaning play.
  addEventListener("click", (event) => event.detail && event.target.matches("button") && event.target.blur());
  // The keys belong to the player while it is in view. A control keeps Space, and another section's menu all its keys.
  addEventListener("keydown", (event) => {
    const { top, bottom } = byId("stage").getBoundingClientRect();
    const taken = event.target.matches(event.key === " " ? "select, button" : "select:not(#ranks)");
    if (top > innerHeight || bottom < 0 || taken || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    keys[event.key]();
  });
}
