// A lane for each worker, with hidden communication as a thin strip under it. Times are in microseconds.

const SPAN_KINDS = {
  compute: ["compute", colour("blue")],
  communication: ["exposed communication", colour("orange")],
  hidden: ["hidden communication", colour("green")],
  wait: ["waiting for commands", colour("line")],
};
const micros = (value) => seconds(value / 1e6);

function drawLanes({ workers }, [from, to], width, zoom) {
  const [left, right, lane] = [70, width - 20, workers.length > 16 ? 16 : 34];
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
            const [top, height] = kind === "hidden" ? [0.7, 0.17] : [0, 0.65];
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
    workers.map(({ id }, row) => label(0, (row + 0.35) * lane, `worker ${id}`, { "text-anchor": "start" })),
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
    const span = workers[Math.floor(place)]?.spans.find(
      ([start, length, kind]) => start <= time && time < start + length && (kind === "hidden") === place % 1 > 0.67,
    );
    tip(event, span && `${span[3]}\n${SPAN_KINDS[span[2]][0]}, ${micros(span[1])}`);
  };
  const pressed = (event) => {
    anchor = timeAt(event);
    node.setPointerCapture(event.pointerId);
  };
  const released = (event) => {
    const [start, end] = [anchor ?? timeAt(event), timeAt(event)].sort((a, b) => a - b);
    anchor = null;
    tip(event);
    if (x(end) - x(start) > 4) zoom([start, Math.max(end, start + 1)]);
  };
  return fill(node, {
    onpointerdown: pressed,
    onpointermove: moved,
    onpointerup: released,
    onpointerleave: (event) => tip(event),
  });
}

function drawTimeline(data) {
  byId("timeline").hidden = byId("timeline-link").hidden = false;
  let view = [0, data.length];
  const zoom = (wanted) => {
    view = wanted;
    again();
  };
  const again = fitted(byId("timeline-chart"), (width) =>
    show(
      byId("timeline-chart"),
      drawLanes(data, view, width, zoom),
      legend(Object.values(SPAN_KINDS)),
      data.grain > 0 && html("p", { class: "note" }, `Events shorter than ${micros(data.grain)} are drawn together.`),
      view[1] - view[0] < data.length &&
        html("button", { style: "margin-top:10px", onclick: () => zoom([0, data.length]) }, "Show all"),
    ),
  );
  const card = (title, about, rows) =>
    html(
      "div",
      { class: "card" },
      html("h3", {}, title),
      html("div", { class: "caption" }, about),
      html("div", { class: "bars" }, rows),
    );
  const share = (totals) => totals.compute / (totals.compute + totals.communication) || 0;
  show(
    byId("timeline-totals"),
    card(
      "Each worker",
      "Its time by kind, and the part of its busy time that was compute.",
      data.workers.map(({ id, totals }) => [
        html("span", {}, `worker ${id}`),
        bar(
          ["compute", "communication", "wait"].map((kind) => [totals[kind] / data.length, SPAN_KINDS[kind][1]]),
          percent(share(totals)),
        ),
      ]),
    ),
    card(
      "What took longest",
      "Summed over the workers.",
      data.longest.map(([name, kind, count, total]) => [
        html("span", { title: `${name}, ${plural(count, "event")}` }, name),
        bar([[total / (data.longest[0][3] || 1), SPAN_KINDS[kind][1]]], micros(total)),
      ]),
    ),
  );
}
