// A line chart. An axis is {low, high, ticks, format, log, title}; a series is {points, stroke, width, dash}.

function scale({ low, high, log }, from, to) {
  const warp = log ? Math.log : (value) => value;
  return (value) => from + ((warp(value) - warp(low)) / (warp(high) - warp(low) || 1)) * (to - from);
}

const thinned = (ticks, room) => ticks.filter((_, index) => index % Math.ceil(ticks.length / room) === 0);

// `behind` and `above` draw more, given the two scales. `describe` gives the tip for one of `stops`.
function chart({ title, width, height, x, y, series, behind, above, stops, describe }) {
  const left = 12 + 7 * most(y.ticks.map((tick) => y.format(tick).length));
  const [right, top, bottom] = [width - 20, 26, height - 40];
  const [across, up] = [scale(x, left, right), scale(y, bottom, top)];
  const cursor = svg("path", { stroke: colour("soft"), "stroke-dasharray": "2 3" });
  const node = picture(
    [0, 0, width, height],
    title,
    behind?.(across, up),
    thinned(y.ticks, (bottom - top) / 28).map((tick) => [
      svg("path", { class: "rule", d: `M${left} ${up(tick)}H${right}` }),
      label(left - 7, up(tick), y.format(tick), { "text-anchor": "end" }),
    ]),
    thinned(x.ticks, (right - left) / 58).map((tick) => [
      svg("path", { class: "rule", d: `M${across(tick)} ${bottom}v5` }),
      label(across(tick), bottom + 14, x.format(tick)),
    ]),
    label((left + right) / 2, height - 8, x.title),
    // An inner picture clips the curves that leave the axes.
    svg(
      "svg",
      { y: top, width, height: bottom - top + 2, viewBox: `0 ${top} ${width} ${bottom - top + 2}` },
      series.map(({ points, stroke, width = 2, dash }) =>
        line(through(points.map(([a, b]) => [across(a), up(b)])), stroke, width, { "stroke-dasharray": dash }),
      ),
    ),
    above?.(across, up),
    cursor,
  );
  const moved = (event) => {
    const place = event.clientX - node.getBoundingClientRect().left;
    const misses = stops.map((stop) => Math.abs(across(stop) - place));
    const nearest = misses.indexOf(least(misses));
    cursor.setAttribute("d", `M${across(stops[nearest])} ${top}V${bottom}`);
    tip(event, describe(nearest));
  };
  const gone = (event) => {
    cursor.removeAttribute("d");
    tip(event);
  };
  return fill(node, pointing(moved, gone));
}

const dot = (cx, cy, tint, r = 4) =>
  svg("circle", { cx, cy, r, fill: tint, stroke: colour("card"), "stroke-width": 1.2 });
