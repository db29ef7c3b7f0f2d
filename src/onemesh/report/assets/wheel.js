// The cluster as a wheel: hosts on the rim in ring order, switches inside, and streams through them.

const RIM = 200;
const NAMED = 48; // with more hosts than this, racks are labelled instead

function layOutWheel(data) {
  const switches = data.switches.map(([name, parent, bandwidth]) => ({ name, parent, bandwidth, hosts: [] }));
  const hosts = data.hosts.map(([name, rack]) => ({ name, rack, route: [] }));
  for (const host of hosts) {
    for (let above = host.rack; above !== null; above = switches[above].parent) host.route.push(switches[above]);
    for (const node of host.route) node.hosts.push(host);
  }
  // Where no one switch is above all hosts, the hub stands for the network that joins them.
  const hub = { name: "network", hosts, unnamed: true };
  const joined = !switches.some((node) => node.hosts.length === hosts.length);
  if (joined) for (const host of hosts) host.route.push(hub);
  const racks = [...new Set(hosts.map((host) => host.rack))];
  const gap = racks.length > 1 ? Math.max(0.6, (0.12 * hosts.length) / racks.length) : 0;
  const pitch = (2 * Math.PI) / (hosts.length + gap * racks.length);
  const deepest = most(hosts.map((host) => host.route.filter((node) => node.hosts.length < hosts.length).length));
  let turn = -0.5 - gap / 2;
  hosts.forEach((host, index) => {
    turn += 1 + (index && host.rack === hosts[index - 1].rack ? 0 : gap);
    host.angle = turn * pitch;
    host.at = polar(RIM, host.angle);
  });
  const nodes = joined ? [...switches, hub] : switches;
  for (const node of nodes) {
    const [first, last] = [node.hosts[0], node.hosts.at(-1)];
    const route = first.route.slice(first.route.indexOf(node));
    const depth = route.filter((above) => above.hosts.length < hosts.length).length;
    node.angle = (first.angle + last.angle) / 2;
    node.at = polar((RIM * depth) / (deepest + (hosts.length > 64 ? 0.45 : 0.85)), node.angle);
    node.above = route[1];
  }
  const members = racks.filter((rack) => rack !== null).map((rack) => hosts.filter((host) => host.rack === rack));
  return { hosts, switches, nodes, pitch, racks: members };
}

// A spline through the switches on the way, drawn slightly straighter so that streams stay apart.
function stream(source, target, pitch) {
  const turn = source.route.findIndex((node) => target.route.includes(node));
  const down = target.route.slice(0, target.route.indexOf(source.route[turn])).reverse();
  const way = [source, ...source.route.slice(0, turn + 1), ...down, target].map((node) => node.at);
  const apart = Math.abs(source.angle - target.angle) / pitch;
  const pull = way.length > 3 ? 0.9 : Math.min(0.8, 0.15 + 0.12 * apart);
  const bends = way.map((at, index) => mix(mix(source.at, target.at, index / (way.length - 1)), at, pull));
  const curves = bends
    .slice(1, -1)
    .map(
      (at, index) => `Q${point(at)} ${point(index + 3 === way.length ? target.at : mix(at, bends[index + 2], 0.5))}`,
    );
  return { d: `M${point(source.at)}${curves.join("")}`, from: bends.at(-2) };
}

function drawStreams({ hosts, pitch }, links, tint, size) {
  const few = hosts.length <= 64;
  const streams = links.map(([source, target]) => ({ ...stream(hosts[source], hosts[target], pitch), source, target }));
  const heads = streams.map(({ from, target }) => {
    const to = hosts[target].at;
    return arrowhead(from, mix(to, from, size / Math.hypot(to[0] - from[0], to[1] - from[1])), 6 + size / 2);
  });
  const [near, far] = [true, false].map((inside) =>
    streams.filter(({ source, target }) => (hosts[source].rack === hosts[target].rack) === inside),
  );
  const crowd = Math.max(far.length, 1);
  // Separate translucent paths add up, so a crowded uplink looks crowded. Thousands are joined in batches.
  const batches = range(Math.min(far.length, 400)).map((first) => far.filter((_, index) => index % 400 === first));
  return svg(
    "g",
    { class: "streams" },
    line(near.map(({ d }) => d).join(""), tint, few ? 2 : 1, { opacity: 0.85 }),
    batches.map((batch) =>
      line(batch.map(({ d }) => d).join(""), tint, crowd > 128 ? 0.7 : 2, {
        opacity: Math.max(0.2, Math.min(0.85, 6 / Math.sqrt(crowd))),
      }),
    ),
    few && svg("path", { d: heads.join(""), fill: tint }),
  );
}

function drawRim({ hosts, switches, racks, pitch }, size, labelled) {
  const spoke = (angle, radius, text, attributes) => {
    const flip = angle > Math.PI;
    return label(flip ? -radius : radius, 0, shorten(text, 11), {
      "text-anchor": flip ? "end" : "start",
      transform: `rotate(${(angle * 180) / Math.PI + (flip ? 90 : -90)})`,
      ...attributes,
    });
  };
  const band = RIM + size + 6;
  const named = labelled && hosts.length <= NAMED;
  return [
    racks.map((members, index) => {
      const [from, to] = [members[0].angle - pitch * 0.45, members.at(-1).angle + pitch * 0.45];
      const d = `M${point(polar(band, from))}A${band} ${band} 0 ${+(to - from > Math.PI)} 1 ${point(polar(band, to))}`;
      const { name } = switches[members[0].rack];
      return [
        svg("path", {
          d,
          fill: "none",
          stroke: hue(index),
          "stroke-width": 6,
          ...tipped(`${name}: ${plural(members.length, "host")}`),
        }),
        labelled && !named && index % Math.ceil(racks.length / 64) === 0 && spoke((from + to) / 2, band + 9, name),
      ];
    }),
    hosts.length <= 2000 &&
      hosts.map(({ name, at, angle }) => [
        svg("circle", { cx: at[0], cy: at[1], r: size, fill: colour("ink"), ...tipped(name) }),
        named && spoke(angle, band + 9, name),
      ]),
  ];
}

function drawWheel(wheel, overlay, tints, title) {
  const { hosts, nodes } = wheel;
  const size = Math.max(0.7, Math.min(7, 260 / hosts.length));
  const side = nodes.length > 64 ? 4 : nodes.length > 12 ? 7 : 12;
  const cables = [
    ...nodes.filter((node) => node.above).map((node) => [node.at, node.above.at]),
    ...(hosts.length <= 2000 ? hosts : []).map((host) => [host.at, host.route[0].at]),
  ];
  const roots = overlay.links.map((links) => {
    const senders = new Set(links.map(([source]) => source));
    return hosts[links.find(([, target]) => !senders.has(target))?.[1]];
  });
  const names = hosts.length <= NAMED ? hosts : wheel.switches;
  // Names keep their size in pixels. On a narrow screen they would leave the wheel no room, so a tap gives them.
  const across = byId("network-pictures").clientWidth;
  const half = (across < 774 ? across : across / 2) / 2 - 20;
  const [labelled, letters] = [half > 190, most([0, ...names.map(({ name }) => Math.min(name.length, 11))])];
  const reach = labelled ? Math.max(RIM + 26 + 7.5 * letters, (RIM + 26) / (1 - (6.5 * letters) / half)) : RIM + 26;
  return picture(
    [-reach, -reach, 2 * reach, 2 * reach],
    title,
    line(cables.map(through).join(""), colour("line"), hosts.length > 200 ? 0.5 : 1.2),
    overlay.links.map((links, channel) => drawStreams(wheel, links, tints[channel], size)),
    drawRim(wheel, size, labelled),
    roots.map(
      (host, channel) =>
        host &&
        svg("circle", {
          cx: host.at[0],
          cy: host.at[1],
          r: Math.max(size, 4) + 5 - 3 * channel,
          fill: tints[channel],
          ...tipped(`root: ${host.name}`),
        }),
    ),
    nodes.map((node, index) => {
      const [[x, y], sent] = [node.at, overlay.uplinks[index]];
      const facts = [
        node.name,
        plural(node.hosts.length, "host"),
        sent && `${bytes(sent)} on its uplink`,
        node.bandwidth && speed(node.bandwidth),
      ];
      return [
        svg("rect", {
          x: x - side / 2,
          y: y - side / 2,
          width: side,
          height: side,
          rx: side / 5,
          fill: colour("card"),
          stroke: colour(node.unnamed ? "grey" : "ink"),
          "stroke-width": side / 7,
          ...tipped(facts.filter(Boolean).join("\n")),
        }),
        nodes.length <= (labelled ? 12 : 5) && label(x, y + 17, shorten(node.name, 14), { class: "strong backed" }),
      ];
    }),
  );
}
