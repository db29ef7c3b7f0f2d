// A grid cut among the workers, one worker's halo, and the scaling curves.

const HALO = 6;

// One side of the grid: `corner` maps fractions of its two axes to the page, and `unit` gives a piece's colour.
function drawFace(rows, columns, corner, unit, lightness) {
  const patch = (top, bottom, left, right) =>
    through([corner(top, left), corner(top, right), corner(bottom, right), corner(bottom, left)]) + "Z";
  const paths = new Map();
  for (const row of range(rows)) {
    for (const column of range(columns)) {
      const piece = patch(row / rows, (row + 1) / rows, column / columns, (column + 1) / columns);
      paths.set(unit(row, column), (paths.get(unit(row, column)) ?? "") + piece);
    }
  }
  const cuts = (count, ends) => (count > 100 ? [] : range(count + 1).map((index) => through(ends(index / count))));
  const borders = [
    ...cuts(rows, (at) => [corner(at, 0), corner(at, 1)]),
    ...cuts(columns, (at) => [corner(0, at), corner(1, at)]),
  ];
  return [
    [...paths].map(([index, d]) => svg("path", { d, fill: hue(index, lightness), "shape-rendering": "crispEdges" })),
    line(borders.join(""), "#fff", Math.max(rows, columns) > 24 ? 0.5 : 1.5),
  ];
}

const occupied = (counts, shape) => counts.map((count, axis) => Math.min(count, shape[axis]));
const product = (values) => values.reduce((a, b) => a * b);

function drawCut({ counts, colours, kind }, { shape, periodic }) {
  const [rows, columns = 1, layers = 1] = occupied(counts, shape);
  const solid = shape.length === 3;
  // A very thin grid is drawn thicker than it is.
  const [height, width = 60, depth = 0] = shape.map((size) => (solid ? 220 : 290) * Math.max(size / most(shape), 0.2));
  const at = (down, across, back) => [across * width + back * depth * 0.33, down * height - back * depth * 0.33];
  const unit = (row, column, layer) => colours[(row * (counts[1] ?? 1) + column) * (counts[2] ?? 1) + layer];
  const [row, column] = [rows, columns].map((count) => Math.floor(count / 2));
  const [x, y, w, h] = [(column * width) / columns, (row * height) / rows, width / columns, height / rows];
  const strips = [
    row > 0 && [x, y - HALO, w, HALO],
    row + 1 < rows ? [x, y + h, w, HALO] : periodic && rows > 1 && [x, 0, w, HALO],
    column > 0 && [x - HALO, y, HALO, h],
    column + 1 < columns ? [x + w, y, HALO, h] : periodic && columns > 1 && [0, y, HALO, h],
  ];
  const box = ([x, y, width, height], tint) => svg("rect", { x, y, width, height, fill: tint });
  const [fullWidth, fullHeight] = [width + depth * 0.33, height + depth * 0.33];
  return picture(
    [(fullWidth - 300) / 2, -depth * 0.33 - 2, 300, fullHeight + 4],
    `The grid in ${kind}s`,
    drawFace(
      rows,
      columns,
      (down, across) => at(down, across, 0),
      (r, c) => unit(r, c, 0),
      74,
    ),
    solid &&
      drawFace(
        layers,
        columns,
        (back, across) => at(0, across, back),
        (l, c) => unit(0, c, l),
        82,
      ),
    solid &&
      drawFace(
        rows,
        layers,
        (down, back) => at(down, 1, back),
        (r, l) => unit(r, columns - 1, l),
        64,
      ),
    strips.filter(Boolean).map((strip) => box(strip, "#e8590c")),
    box([x, y, w, h], "#18202c"),
  );
}

function drawScaling({ points }, efficient, law, asSpeedup, width) {
  const workers = points.map((one) => one.workers);
  const ticks = range(Math.floor(Math.log2(workers.at(-1))) + 1).map((power) => 2 ** power);
  const value = (one, speedup) => (asSpeedup ? speedup : speedup / one.workers);
  const along = (speedup) => points.map((one) => [one.workers, value(one, speedup(one))]);
  const values = points.map((one) => value(one, one.speedup));
  return [
    chart({
      title: "Scaling with the workers",
      width,
      height: 280,
      x: { low: 1, high: workers.at(-1), log: true, format: whole, title: "workers", ticks },
      y: asSpeedup
        ? { low: least(values), high: workers.at(-1), log: true, format: (tick) => `${whole(tick)}×`, ticks }
        : { low: 0, high: most(values) * 1.03, format: percent, ticks: range(6).map((index) => index / 5) },
      series: [
        { points: along((one) => one.workers), stroke: colour("green"), width: 1 },
        { points: along((one) => efficient * one.workers), stroke: colour("orange"), width: 1 },
        { points: along((one) => one.law), stroke: colour("grey"), dash: "5 5" },
        { points: along((one) => one.speedup), stroke: colour("blue"), width: 2.5 },
      ],
      above: (x, y) => values.map((one, index) => dot(x(workers[index]), y(one), colour("blue"))),
      stops: workers,
      describe: (index) => {
        const one = points[index];
        return [
          plural(one.workers, "worker"),
          `${one.shape.join(" × ")} cells`,
          `${seconds(one.seconds)} a step`,
          `speed-up ${digits(one.speedup)}, efficiency ${percent(one.efficiency)}`,
        ].join("\n");
      },
    }),
    legend([
      [asSpeedup ? "speed-up" : "efficiency", colour("blue")],
      [`${law}'s law, fitted`, colour("grey")],
      ["ideal", colour("green")],
      [`${percent(efficient)} of it`, colour("orange")],
    ]),
  ];
}

// Only the counts on the curve have been priced, so it says between which two the crossing lies.
function efficiencyOf(points, efficient) {
  const below = points.findIndex((one) => one.efficiency < efficient);
  const at = (one) => `${percent(one.efficiency)} at ${plural(one.workers, "worker")}`;
  if (below < 0) return `stays above ${percent(efficient)} as far as the curve goes: it is ${at(points.at(-1))}`;
  return `is ${at(points[below - 1])} and ${at(points[below])}, so it falls below ${percent(efficient)} between them`;
}

function drawGrid({ problem, workers, decompositions, strong, weak, coloured, efficient }) {
  byId("grid-about").textContent =
    `A grid of ${problem.shape.map(whole).join(" × ")} cells on ${plural(workers, "worker")}, ` +
    `coloured by ${coloured}. In each step a worker (dark) needs a halo (orange, not to scale) ${plural(problem.halo, "cell")} ` +
    "deep from its neighbours. Rounder pieces have less halo, but more neighbours. Times are predicted for " +
    `${problem.itemsize}-byte cells, of which a worker updates ${digits(problem.rate / 1e9)} billion a second.`;
  const idle = (cut) => workers - product(occupied(cut.counts, problem.shape));
  const lightest = least(decompositions.map((cut) => cut.halo_bytes));
  show(
    byId("grid-cuts"),
    decompositions.map((cut) =>
      html(
        "div",
        { class: "card" },
        html(
          "h3",
          {},
          `${cut.counts.map(whole).join(" × ")} ${cut.kind}s`,
          decompositions.length > 1 && cut.halo_bytes === lightest && html("span", { class: "badge" }, "least halo"),
        ),
        html(
          "div",
          { class: "caption" },
          `each of up to ${cut.piece.map(whole).join(" × ")} cells`,
          idle(cut) > 0 && `; ${whole(idle(cut))} are empty`,
        ),
        figures([
          [bytes(cut.halo_bytes), "halo a worker"],
          [whole(cut.neighbours), cut.neighbours === 1 ? "neighbour" : "neighbours"],
          [seconds(cut.communication_seconds), "to exchange"],
          [seconds(cut.compute_seconds), "to compute"],
        ]),
        drawCut(cut, problem),
      ),
    ),
  );
  const curves = [
    [strong, "Strong scaling", "Amdahl", "The same grid on more workers."],
    [weak, "Weak scaling", "Gustafson", "The grid grows with the workers."],
  ];
  const cards = curves.map(() => html("div", { class: "card" }));
  if (strong.points.length < 2) return;
  show(byId("grid-curves"), cards);
  curves.forEach(([curve, title, law, about], index) =>
    fitted(cards[index], (width) => {
      const verdict = efficiencyOf(curve.points, efficient);
      show(
        cards[index],
        html("h3", {}, title),
        html("div", { class: "caption" }, `${about} Efficiency ${verdict}.`),
        drawScaling(curve, efficient, law, curve === strong, width),
      );
    }),
  );
}
