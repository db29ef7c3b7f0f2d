// The inside of a host: GPUs in a row, their links above them, and their nearest NICs below.

function drawMachine({ gpus, nics, links, switched }) {
  const width = Math.max(gpus.length * 84, nics.length * 56, 320);
  const [gpuAt, nicAt] = [gpus, nics].map((all) => (index) => ((index + 0.5) * width) / all.length);
  const rise = links.length ? 16 + 70 * (most(links.map(([a, b]) => b - a)) / gpus.length) : switched.length ? 56 : 0;
  const box = (x, y, side, text, stroke, about) =>
    svg(
      "g",
      tipped(about),
      svg("rect", {
        x: x - side / 2,
        y,
        width: side,
        height: 30,
        rx: 6,
        fill: colour("card"),
        stroke,
        "stroke-width": 2,
      }),
      label(x, y + 15, text, { class: "strong" }),
    );
  const numas = [...new Set(gpus.map((gpu) => gpu.numa))].filter((numa) => numa !== null).sort((a, b) => a - b);
  const drawing = picture(
    [0, -rise - 4, width, rise + (nics.length ? 114 : 38)],
    "The inside of a host",
    links.map(([a, b, count]) =>
      line(
        `M${gpuAt(a)} 0Q${gpuAt((a + b) / 2)} ${-32 - (140 * (b - a)) / gpus.length} ${gpuAt(b)} 0`,
        colour("green"),
        Math.min(1.5 * count, 5),
      ),
    ),
    switched.map(([gpu, count]) => [
      line(`M${gpuAt(gpu)} 0V-26`, colour("green"), 4),
      label(gpuAt(gpu) + 18, -13, `×${count}`),
    ]),
    switched.length > 0 && box(width / 2, -56, width - 20, "NVSwitch", colour("green"), "NVSwitch"),
    gpus.map(({ name, numa, nic }, index) => [
      nic !== null && line(`M${gpuAt(index)} 30L${nicAt(nic)} 76`, colour("grey"), 1.5),
      box(gpuAt(index), 0, 64, `GPU ${index}`, numa === null ? colour("grey") : hue(numa), name),
    ]),
    nics.map(({ name, bandwidth }, index) =>
      box(nicAt(index), 76, 50, `NIC ${index}`, colour("grey"), bandwidth ? `${name}\n${speed(bandwidth)}` : name),
    ),
  );
  drawing.style.cssText = `max-width:${width * 1.1}px;min-width:${width * 0.45}px`;
  show(
    byId("machine"),
    html("h3", {}, "Inside a host"),
    html("div", { style: "overflow-x:auto" }, drawing),
    legend([
      ...numas.map((numa) => [`NUMA node ${numa}`, hue(numa)]),
      ...(rise ? [["NVLink or xGMI", colour("green")]] : []),
      ...(nics.length ? [["each GPU's nearest NIC", colour("grey")]] : []),
    ]),
  ).hidden = false;
}
