// The planner's candidates, with a bar for each one's time and one for its memory.

const PART_COLOURS = ["blue", "orange", "green", "purple", "pink", "grey"];

function drawPlan({ device, usable, candidates }) {
  byId("plan").hidden = byId("plan-link").hidden = false;
  const [best] = candidates;
  show(
    byId("plan-about"),
    html("b", {}, best.fits ? `${best.mesh} is fastest, at ${seconds(best.seconds)} a step. ` : "No mesh fits. "),
    `These are predictions for ${device}, with ${bytes(usable)} to use. Each mesh has its best micro-batch.`,
  );
  const card = (title, about, kind, total, format) => {
    const names = Object.keys(best[kind]);
    const tint = (index) => (index < PART_COLOURS.length ? colour(PART_COLOURS[index]) : hue(index));
    const longest = most(candidates.map((one) => one[total])) || 1;
    const row = (one) => {
      const parts = names.map((name) => `${name}: ${format(one[kind][name] ?? 0)}`);
      const told = tipped([`${one.mesh}, micro-batch ${one.microbatch}`, ...parts].join("\n"));
      const shares = names.map((name, index) => [(one[kind][name] ?? 0) / longest, tint(index)]);
      const over = kind === "memory" && !one.fits ? " ✗" : "";
      return [html("span", told, one.mesh), fill(bar(shares, format(one[total]) + over), told)];
    };
    return barsCard(title, about, candidates.map(row), legend(names.map((name, index) => [name, tint(index)])));
  };
  show(
    byId("plan-bars"),
    card("Time of a step", "On the busiest stage.", "time", "seconds", seconds),
    card("Peak memory", "On the fullest worker. A mesh with ✗ does not fit.", "memory", "peak_bytes", bytes),
  );
}
