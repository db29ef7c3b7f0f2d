// A lane for each worker, with hidden communication as a thin strip under it. Times are in microseconds.

const SPAN_KINDS = {
  compute: ["compute", colour("blue")],
  communication: ["exposed communication", colour("orange")],
  hidden: ["hidden communication", colour("green")],
  wait: ["waiting for commands", colour("line")],
};
const micros = (value) => seconds(value / 1e6);

function drawLanes({ workers }, [from, to], width, zoom) {
  const [left, right, lane] = [70, width - 20, Math.max(1, Math.min(34, 640 / workers.length))];
  const labelled = Math.ceil(16 / lane);
  const [x, bottom] = [scale({ low: from, high: to }, left, right), lane * workers.length];
  const unit = 10 ** Math.floor(Math.log10(to - from) - 1);
  const gap = unit * [1, 2, 5, 10, 20, 50].find((count) => x(from + unit * count) - left > 70 || count === 50);
  const ticks = range(Math.floor((to - from) / gap) + 1).map((index) => index * gap);
  const path = (kind) =>
    workers
      .flatMap(({ spans }, row) =>
        spans
          .filter((span) => span[2] === kind && span[0] < to && span[0] + span[1] > from)
          .map(([start, length]) => {
            const [top, height] = kind === "hidden" ? [0.7, 0.17] : [0, lane < 6 ? 1 : 0.65];
            const [a, b] = [x(Math.max(start, from)), x(Math.min(start + length, to))];
            return `M${a.toFixed(2)} ${(row + top) * lane}H${b.toFixed(2)}v${height * lane}H${a.toFixed(2)}Z`;
          }),
      )
      .join("");
  const brush = svg("rect", { height: bottom, fill: colour("ink"), opacity: 0.15 });
  const node = picture(
    [0, 0, width, bottom + 24],
    "The workers' timeline",
    ticks.map((tick) => [
      svg("path", { class: "rule", d: `M${x(from + tick)} 0V${bottom + 3}` }),
      label(x(from + tick), bottom + 14, from && tick ? `+${micros(tick)}` : micros(from + tick)),
    ]),
    workers.map(
      ({ id }, row) =>
        row % labelled === 0 && label(0, Math.max((row + 0.35) * lane, 7), `worker ${id}`, { "text-anchor": "start" }),
    ),
    Object.entries(SPAN_KINDS).map(([kind, [, tint]]) => svg("path", { class: kind, d: path(kind), fill: tint })),
    brush,
  );
  let anchor = null;
  const timeAt = (event) => {
    const part = (event.clientX - node.getBoundingClientRect().left - left) / (right - left);
    return from + (to - from) * Math.max(0, Math.min(part, 1));
  };
  const moved = (event) => {
    const [time, place] = [timeAt(event), (event.clientY - node.getBoundingClientRect().top) / lane];
    if (anchor !== null) fill(brush, { x: x(Math.min(anchor, time)), width: Math.abs(x(time) - x(anchor)) });
    const [worker, under] = [workers[Math.floor(place)], lane >= 6 && place % 1 > 0.67];
    const span = worker?.spans.find(
      ([start, length, kind]) => start <= time && time < start + length && (kind === "hidden") === under,
    );
    const facts = span && [span[3], span[4], `${SPAN_KINDS[span[2]][0]}, ${micros(span[1])}`];
    tip(event, facts && [labelled > 1 && `worker ${worker.id}`, ...facts].filter(Boolean).join("\n"));
  };
  const pressed = (event) => {
    anchor = timeAt(event);
    node.setPointerCapture(event.pointerId);
  };
  const released = (event) => {
    const [start, end] = [anchor ?? timeAt(event), timeAt(event)].sort((a, b) => a - b);
    anchor = null;
    if (x(end) - x(start) <= 4) return;
    tip(event);
    zoom([start, Math.max(end, start + 1)]);
  };
  return fill(fill(node, pointing(moved)), { onpointerdown: pressed, onpointerup: released });
}

function drawMemory({ from, to, bytes: levels }, width) {
  const times = levels.map((_, index) => from + ((to - from) * (index + 0.5)) / levels.length);
  const [start, high] = [Math.max(from, 0), most(levels) || 1];
  const spaced = (low, top) => range(5).map((index) => low + ((top - low) * index) / 4);
  return chart({
    title: "Memory over time",
    width,
    height: 220,
    x: { low: from, high: to, format: micros, title: "time", ticks: spaced(start, to) },
    y: { low: 0, high: high * 1.05, format: bytes, ticks: spaced(0, high) },
    series: [{ points: levels.map((level, index) => [times[index], level]), stroke: colour("purple") }],
    stops: times,
    describe: (index) => `${bytes(levels[index])} at ${micros(Math.max(times[index], 0))}`,
  });
}

function drawTotals({ workers, longest, length }) {
  const share = (totals) => totals.compute / (totals.compute + totals.communication) || 0;
  const ofWorker = ({ id, totals }) => {
    const facts = [
      `${percent(share(totals))} compute`,
      `waits ${micros(totals.communication)} for others and ${micros(totals.wait)} for commands`,
    ];
    const parts = ["compute", "communication", "wait"].map((kind) => [totals[kind] / length, SPAN_KINDS[kind][1]]);
    return [html("span", {}, `worker ${id}: ${facts.join("; ")}`), bar(parts, micros(totals.compute))];
  };
  const costs = (kind) =>
    longest[kind].map(([name, place, total]) => [
      html("span", {}, place ? `${name} at ${place}` : name),
      bar([[total / (longest[kind][0][2] || 1), SPAN_KINDS[kind][1]]], micros(total)),
    ]);
  const busiest = workers.toSorted((a, b) => b.totals.compute - a.totals.compute);
  const cards = [
    barsCard("Each worker", "The one that computed longest comes first.", busiest.map(ofWorker)),
    barsCard("The costliest ops", "Summed over the workers.", costs("compute")),
    longest.communication.length > 0 &&
      barsCard("The costliest moves and waits", "Summed over the workers.", costs("communication")),
  ].filter(Boolean);
  for (const card of cards) card.querySelector(".bars").classList.add("wide");
  return cards;
}

function drawTimeline(data) {
  byId("timeline").hidden = byId("timeline-link").hidden = false;
  byId("finding").textContent = data.finding ?? "";
  let view = data.busy;
  const zoom = ([from, to]) => {
    view = [Math.max(from, 0), Math.min(Math.max(to, from + 1), data.length)];
    again();
  };
  const scaled = (factor) => mix([0.5, 0.5], [0, 1], factor).map((part) => view[0] + (view[1] - view[0]) * part);
  const button = (text, wanted) => html("button", { onclick: () => zoom(wanted()) }, text);
  const again = fitted(byId("timeline-chart"), (width) =>
    show(
      byId("timeline-chart"),
      html(
        "div",
        { class: "controls" },
        button("Zoom in", () => scaled(0.5)),
        button("Zoom out", () => scaled(2)),
        button("Show all", () => [0, data.length]),
      ),
      drawLanes(data, view, width, zoom),
      legend(Object.values(SPAN_KINDS)),
      data.grain > 0 && html("p", { class: "note" }, `Events shorter than ${micros(data.grain)} are drawn together.`),
    ),
  );
  const memory = data.memory?.bytes.length && html("div", { class: "card", id: "memory" });
  show(byId("timeline-totals"), drawTotals(data), memory || false);
  const about = [html("h3", {}, "Memory over time"), html("div", { class: "caption" }, "On the fullest worker.")];
  if (memory) fitted(memory, (width) => show(memory, about, drawMemory(data.memory, width)));
}
