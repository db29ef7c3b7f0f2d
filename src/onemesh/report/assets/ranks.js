// The ranks as a ring or as two trees, with an arrow for each move of a step.

// `at` maps 0 to 1 to the way from one rank's centre to another's, and `edge` is the part that a rank covers.
function drawMove([, , chunk, adds], at, edge) {
  const [tint, end] = [colour(adds ? "orange" : "blue"), 1 - edge];
  return [
    line(through(range(13).map((index) => at(edge + ((end - 1.3 * edge) * index) / 12))), tint, 2.5),
    svg("path", { d: arrowhead(at(end - edge / 3), at(end), 11), fill: tint }),
    label(...at(0.5 - edge / 5), `c${chunk}`, { class: "strong backed" }),
  ];
}

const drawRanks = (places, r) =>
  places.map(([cx, cy], rank) => [
    svg("circle", { cx, cy, r, fill: hue(rank, 42) }),
    label(cx, cy, rank, { style: "fill:#fff;--size:14px;font-weight:700" }),
  ]);

function drawRing(script, moves) {
  const ranks = script.given.length;
  const [around, radius] = ranks > 6 ? [165, 15] : [140, 22];
  const place = (rank) => polar(around, (2 * Math.PI * rank) / ranks);
  const edge = ((radius + 3) * ranks) / (2 * Math.PI * around);
  return picture(
    [-200, -185, 400, 370],
    "The ring",
    svg("circle", { r: around, class: "rule", "stroke-width": 2 }),
    moves.map((move) => drawMove(move, (part) => place(move[0] + part * ((move[1] - move[0] + ranks) % ranks)), edge)),
    drawRanks(range(ranks).map(place), radius),
  );
}

// Straight arrows, since a scatter or a gather goes across the ring.
function drawSenders(script, moves) {
  const ranks = script.given.length;
  const places = range(ranks).map((rank) => polar(110, (2 * Math.PI * rank) / ranks));
  const pairs = [...new Map(moves.map((move) => [`${move[0]} → ${move[1]}`, move]))];
  const arrow = ([, [source, target, , adds]]) => {
    const [a, b, tint] = [places[source], places[target], colour(adds ? "orange" : "blue")];
    const edge = 16 / Math.hypot(b[0] - a[0], b[1] - a[1]);
    const end = mix(a, b, 1 - edge);
    return [line(through([mix(a, b, edge), end]), tint, 2.5), svg("path", { d: arrowhead(a, end, 11), fill: tint })];
  };
  return [
    picture([-130, -130, 260, 260], "Who sends to whom", pairs.map(arrow), drawRanks(places, 14)),
    html("p", { class: "note senders" }, pairs.map(([text]) => text.replaceAll(" ", "\u00a0")).join(", ")),
  ];
}

function drawTree(places, links, moves) {
  const arrows = moves.map((move) => {
    const [a, b] = [places[move[0]], places[move[1]]];
    const length = Math.hypot(b[0] - a[0], b[1] - a[1]);
    const opposed = moves.some(([source, target]) => source === move[1] && target === move[0]);
    const aside = [a[1] - b[1], b[0] - a[0]].map((part) => (opposed ? (part * 9) / length : 0));
    return drawMove(move, (part) => mix(a, b, part).map((value, axis) => value - aside[axis]), 16 / length);
  });
  const branches = links.map((pair) => through(pair.map((rank) => places[rank])));
  return [line(branches.join(""), colour("line"), 2), arrows, drawRanks(places, 14)];
}

function drawTrees(script, moves) {
  const [ranks, each] = [script.given.length, script.given[0].length / script.channels];
  const ofTree =
    (tree) =>
    ([, , chunk]) =>
      Math.floor(chunk / each) === tree;
  const trees = range(script.channels).map((tree) => {
    const parents = new Map(
      script.steps
        .flat()
        .filter(ofTree(tree))
        .filter((move) => move[3]),
    );
    const depth = (rank) => (parents.has(rank) ? 1 + depth(parents.get(rank)) : 0);
    const children = (rank) => range(ranks).filter((child) => parents.get(child) === rank);
    const walk = (rank) => (children(rank).length ? children(rank).map(walk).toSpliced(1, 0, rank).flat() : [rank]);
    const [order, levels] = [walk(range(ranks).find((rank) => !parents.has(rank))), most(range(ranks).map(depth))];
    const places = range(ranks).map((rank) => [
      10 + (440 * (order.indexOf(rank) + 0.5)) / ranks,
      195 * tree + 20 + (140 * depth(rank)) / levels,
    ]);
    const title = `chunks ${range(each)
      .map((chunk) => tree * each + chunk)
      .join(", ")}`;
    return [
      label(0, 195 * tree + 8, title, { "text-anchor": "start" }),
      drawTree(places, [...parents], moves.filter(ofTree(tree))),
    ];
  });
  return picture([0, 0, 460, 372], "The two trees", trees);
}
