// A ring or the trees in both orders, and the bytes that each puts on the uplinks.

const ORDERS = {
  name: ["In name order", "as a launcher numbers the ranks", colour("orange")],
  ours: ["In onemesh's order", "rack by rack, switch by switch", colour("blue")],
};

function drawUplinks(data, { name, ours }) {
  const rows = data.switches
    .map(([title], index) => [title, name.uplinks[index], ours.uplinks[index]])
    .filter(([, before]) => before !== null)
    .sort((a, b) => b[1] - a[1]);
  const top = most(rows.flatMap((row) => row.slice(1))) || 1;
  const same = rows.every(([, before, after]) => before === after);
  const about = !rows.length
    ? "These hosts have no uplinks between them, so every order sends the same."
    : `${plural(rows.length, "uplink")}, the busiest first: bytes each way in one all-reduce of ${bytes(data.bytes)}. ` +
      (same ? "Here name order sends the same." : "");
  show(
    byId("uplinks"),
    html("h3", {}, "Bytes on each uplink"),
    html("p", { class: "note" }, about),
    rows.length > 0 && [
      html(
        "div",
        { class: "bars", tabindex: 0 },
        rows.map(([title, ...both]) => [
          html("span", tipped(title), title),
          html(
            "div",
            {},
            Object.values(ORDERS).map(([, , tint], side) => bar([[both[side] / top, tint]], bytes(both[side]))),
          ),
        ]),
      ),
      legend(Object.values(ORDERS).map(([title, , tint]) => [title, tint])),
    ],
  );
}

function drawNetwork(data) {
  if (data.hosts.length === 1) {
    show(
      byId("network-intro"),
      html("h2", {}, "One host"),
      html(
        "p",
        {},
        "Nothing crosses a network here. Give a file with switches as ",
        html("code", {}, "--topology"),
        " to see the ring and the trees over the racks.",
      ),
    );
    byId("uplinks").hidden = true;
    return;
  }
  const wheel = layOutWheel(data);
  const { buttons, choose } = choices({ ring: "Ring", tree: "Double binary tree" }, (algorithm) => {
    const trees = [colour("green"), colour("purple")];
    show(
      byId("network-pictures"),
      Object.entries(ORDERS).map(([order, [title, how, tint]]) => {
        const overlay = data.overlays[algorithm][order];
        const between = overlay.links.flat().filter(([a, b]) => wheel.hosts[a].rack !== wheel.hosts[b].rack);
        const uplinks = overlay.uplinks.filter((sent) => sent !== null);
        return html(
          "div",
          { class: "card" },
          html("h3", {}, title),
          html("div", { class: "caption" }, how),
          figures(
            [
              uplinks.length && [whole(between.length), "streams between racks"],
              uplinks.length && [bytes(most(uplinks)), "on the busiest uplink"],
              [seconds(overlay.seconds), `predicted for ${bytes(data.bytes)}`],
            ],
            tint,
          ),
          drawWheel(wheel, overlay, algorithm === "ring" ? [tint] : trees, title),
          overlay.latency > overlay.seconds / 2 &&
            html("p", { class: "note" }, "Most of this time is the latency of the steps, which no order can save."),
          algorithm === "tree" &&
            legend([
              ["first half of the data", trees[0]],
              ["second half; large dots are roots", trees[1]],
            ]),
        );
      }),
    );
    drawUplinks(data, data.overlays[algorithm]);
  });
  show(byId("network-controls"), buttons);
  choose("ring");
}
