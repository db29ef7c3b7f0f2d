// Time against size for each algorithm, with a band that names the winner between crossovers.

const ALGORITHM_COLOURS = {
  ring: "blue",
  tree: "green",
  hierarchical: "purple",
  halving_doubling: "orange",
  direct: "pink",
  naive: "grey",
};
const BASES = {
  default: "Predicted with default costs; onemesh calibrate measures the real ones.",
  calibrated: "Predicted with calibrated costs.",
  nccl: "These are NCCL's own algorithms, predicted by a model that was fitted to nccl-tests logs.",
};
const tintOf = (algorithm) => colour(ALGORITHM_COLOURS[algorithm] ?? "ink");

function bandwidthAxis(highest) {
  const unit = 10 ** Math.floor(Math.log10(highest || 1) - 1);
  const gap = unit * [2, 5, 10, 20].find((count) => highest <= 6 * count * unit);
  const ticks = range(Math.max(Math.ceil(highest / gap), 1) + 1).map((index) => index * gap);
  return { low: 0, high: ticks.at(-1), ticks, format: (value) => `${digits(value / 1e9)} GB/s` };
}

function timeAxis(shortest, longest) {
  const [low, high] = [Math.floor(Math.log10(shortest)), Math.ceil(Math.log10(longest))];
  const ticks = range(high - low + 1).map((index) => 10 ** (low + index));
  return { low: ticks[0], high: ticks.at(-1), log: true, ticks, format: seconds };
}

function drawTimesChart({ sizes, seconds: times, winners, points, bus_factor: factor }, asBandwidth, width) {
  const names = Object.keys(times);
  const best = sizes.map((_, index) => least(names.map((name) => times[name][index])));
  const shown = points.filter(([size]) => size >= sizes[0] && size <= sizes.at(-1));
  const value = (size, time) => (asBandwidth ? (factor * size) / time : time);
  const values = [...best.map((time, index) => value(sizes[index], time)), ...shown.map((one) => value(...one))];
  const axis = asBandwidth ? bandwidthAxis(most(values)) : timeAxis(least(values), 3 * most(values));
  const reigns = winners.map(([from, name], index) => [name, from, winners[index + 1]?.[0] ?? sizes.at(-1)]);
  return chart({
    title: "Predicted time against size",
    width,
    height: Math.min(460, 200 + width / 3),
    x: {
      low: sizes[0],
      high: sizes.at(-1),
      log: true,
      format: bytes,
      title: "size of the buffer",
      ticks: range(8).map((index) => 64 * 16 ** index),
    },
    y: axis,
    series: names
      .toReversed()
      .map((name) => ({
        points: sizes.map((size, index) => [size, value(size, times[name][index])]),
        stroke: tintOf(name),
      })),
    behind: (x, y) =>
      reigns.map(([name, from, to]) => [
        svg("rect", { x: x(from), width: x(to) - x(from), height: y(axis.low), fill: tintOf(name), opacity: 0.07 }),
        svg("rect", { x: x(from), width: x(to) - x(from), height: 20, fill: tintOf(name) }),
        x(to) - x(from) > 7 * name.length + 4 &&
          label((x(from) + x(to)) / 2, 10, words(name), { style: "fill:var(--card);font-weight:600" }),
      ]),
    above: (x, y) => [
      reigns
        .slice(1)
        .map(([, from, to]) => [
          line(`M${x(from)} 20V${y(axis.low)}`, colour("soft"), 1, { "stroke-dasharray": "4 4" }),
          x(to) - x(from) > 72 &&
            label(x(from) + 5, 38, bytes(from), { class: "strong backed", "text-anchor": "start" }),
        ]),
      svg(
        "g",
        { class: "measured" },
        shown.map(([size, time, name]) => dot(x(size), y(value(size, time)), tintOf(name), 4.5)),
      ),
    ],
    stops: sizes,
    describe: (index) =>
      [
        bytes(sizes[index]),
        ...names
          .toSorted((a, b) => times[a][index] - times[b][index])
          .map((name) => `${words(name)}: ${seconds(times[name][index])}`),
        ...shown
          .filter(([size]) => Math.abs(Math.log2(size / sizes[index])) <= 0.25)
          .map(([, time, name]) => `measured${name ? ` ${words(name)}` : ""}: ${seconds(time)}`),
      ].join("\n"),
  });
}

function crossovers(reigns) {
  return reigns.map(([from, name], index) => [
    index ? ", then " : "",
    html("b", {}, words(name)),
    index ? ` from ${bytes(from)}` : "",
  ]);
}

function drawTimes(charts) {
  const title = ({ collective, ranks, hosts, basis, points }) =>
    `${basis === "nccl" ? "NCCL " : ""}${words(collective)}, ${plural(ranks, "rank")} on ${plural(hosts, "host")}` +
    (points.length ? " (measured)" : "");
  const select = html(
    "select",
    { "aria-label": "Collective" },
    charts.map((one) => html("option", {}, title(one))),
  );
  select.selectedIndex = Math.max(
    0,
    charts.findIndex((one) => one.points.length),
  );
  let view;
  const views = choices({ time: "Time", bandwidth: "Bus bandwidth" }, (chosen) => {
    view = chosen;
    again();
  });
  show(byId("times-controls"), select, views.buttons);
  const again = fitted(byId("times-chart"), (width) => {
    const one = charts[select.selectedIndex];
    const duel = one.ring_or_tree.length > 1 && Object.keys(one.seconds).length > 2;
    show(
      byId("times-chart"),
      drawTimesChart(one, view === "bandwidth", width),
      legend(
        Object.keys(ALGORITHM_COLOURS)
          .filter((name) => name in one.seconds)
          .map((name) => [words(name), tintOf(name)]),
      ),
      html(
        "p",
        { class: "note" },
        "Cheapest: ",
        crossovers(one.winners),
        one.winners.length > 1 ? ". " : " at every size. ",
        duel && ["Of ring and tree alone: ", crossovers(one.ring_or_tree), ". "],
        BASES[one.basis],
        one.points.length > 0 && " Dots are measured.",
      ),
    );
  });
  select.onchange = again;
  views.choose("time");
}
