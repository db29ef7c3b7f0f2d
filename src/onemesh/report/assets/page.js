// Draws each section from the page's data.

function summarise({ network: { hosts, switches, ranks }, example, calibrated }) {
  const racks = new Set(hosts.map(([, rack]) => rack).filter((rack) => rack !== null)).size;
  const where = racks ? ` in ${plural(racks, "rack")}, under ${plural(switches.length, "switch", "switches")}` : "";
  show(
    byId("summary"),
    example && "An example: ",
    html("b", {}, `${plural(ranks, "rank")} on ${plural(hosts.length, "host")}${where}. `),
    example && ["Give your own cluster with ", html("code", {}, "--topology"), ". "],
    `Times are predictions from ${calibrated ? "calibrated" : "default"} costs, except where the page says otherwise.`,
  );
}

const sections = JSON.parse(byId("data").textContent);
summarise(sections);
drawNetwork(sections.network);
if (sections.machine) drawMachine(sections.machine);
drawPlayer(sections.player);
drawTimes(sections.times);
drawGrid(sections.grid);
if (sections.timeline) drawTimeline(sections.timeline);
if (sections.plan) drawPlan(sections.plan);
