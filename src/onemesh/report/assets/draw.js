// Elements, colours and units. Strings become text nodes, never markup.

const byId = (id) => document.getElementById(id);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const colour = (name) => `var(--${name})`;
// Steps of the golden angle keep neighbours apart, however many there are.
const hue = (index, lightness = 55) => `hsl(${(215 + index * 137.5) % 360} 58% ${lightness}%)`;

function fill(node, attributes = {}, children = []) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== undefined) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const scales = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    const { width, height } = target.viewBox.baseVal;
    if (!contentRect.width) scales.unobserve(target);
    else target.style.setProperty("--unit", Math.max(width / contentRect.width, height / contentRect.height));
  }
});

function picture(box, label, ...children) {
  const node = svg("svg", { viewBox: box.join(" "), role: "img", "aria-label": label }, children);
  scales.observe(node);
  return node;
}

const label = (x, y, text, attributes) =>
  svg("text", { x, y, "text-anchor": "middle", "dominant-baseline": "central", ...attributes }, text);
const line = (d, stroke, width, attributes) =>
  svg("path", { d, stroke, "stroke-width": width, class: "line", ...attributes });
const point = ([x, y]) => `${+x.toFixed(1)} ${+y.toFixed(1)}`;
const through = (points) => "M" + points.map(point).join("L");
const polar = (radius, angle) => [radius * Math.sin(angle), -radius * Math.cos(angle)];
const mix = (a, b, part) => a.map((value, axis) => value + (b[axis] - value) * part);

function show(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function arrowhead(from, to, size) {
  const angle = Math.atan2(to[0] - from[0], from[1] - to[1]);
  const barb = (turn) => polar(-size, angle + turn).map((offset, axis) => to[axis] + offset);
  return through([barb(0.45), to, barb(-0.45)]) + "Z";
}

const legend = (items) =>
  html(
    "div",
    { class: "legend" },
    items.map(([text, background]) => html("span", {}, html("i", { style: `background:${background}` }), text)),
  );
const figures = (items, tint) =>
  html(
    "div",
    { class: "figures", style: tint && `--colour:${tint}` },
    items.filter(Boolean).map(([value, text]) => html("div", {}, html("b", {}, value), text)),
  );
const bar = (parts, text) =>
  html(
    "div",
    { class: "bar" },
    parts.map(([share, background]) =>
      html("i", { style: `width:calc((100% - 78px) * ${share});background:${background}` }),
    ),
    html("span", {}, text),
  );

const barsCard = (title, about, rows, ...more) =>
  html(
    "div",
    { class: "card" },
    html("h3", {}, title),
    html("div", { class: "caption" }, about),
    html("div", { class: "bars" }, rows),
    more,
  );

// Buttons of which one is pressed. `choose` presses one from elsewhere.
function choices(names, changed) {
  const choose = (chosen) => {
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === chosen);
    changed(chosen);
  };
  const buttons = Object.entries(names).map(([value, text]) =>
    html("button", { value, onclick: () => choose(value) }, text),
  );
  return { buttons, choose };
}

function tip(event, text) {
  const box = byId("tip");
  box.hidden = !text;
  if (!text) return;
  box.textContent = text;
  box.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 8))}px`;
  box.style.top = `${Math.max(4, event.clientY - box.offsetHeight - 10)}px`;
}

// A finger cannot hover. What it taps stays shown until the next tap, or a scroll.
const pointing = (shown, gone = (event) => tip(event)) => ({
  onpointerdown: shown,
  onpointermove: shown,
  onpointerleave: (event) => event.pointerType !== "touch" && gone(event),
});
const tipped = (text) => pointing((event) => tip(event, text));
addEventListener("pointerdown", (event) => tip(event), true);
addEventListener("pointercancel", (event) => tip(event), true);

// Draws now, and again whenever the node's width changes, so that text keeps its size on any screen.
function fitted(node, draw) {
  let width = 0;
  const again = () => {
    const padding = parseFloat(getComputedStyle(node).paddingLeft);
    width = node.clientWidth;
    draw(Math.max(width - 2 * padding, 240));
  };
  addEventListener("resize", () => node.clientWidth !== width && again());
  again();
  return again;
}

const digits = (value) => (+value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });
const whole = (value) => value.toLocaleString("en");
const plural = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const percent = (share) => `${Math.round(share * 100)}%`;
const words = (name) => name.replaceAll("_", "-");
const shorten = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

function inUnits(value, base, units) {
  const power = Math.max(
    0,
    units.findLastIndex((_, power) => value >= base ** power * 0.9995),
  );
  return `${digits(value / base ** power)} ${units[power]}`;
}

const bytes = (value) => inUnits(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const seconds = (value) => (value ? inUnits(value * 1e9, 1000, ["ns", "µs", "ms", "s"]) : "0");
const speed = (value) => inUnits(value * 8e-6, 1000, ["Mb/s", "Gb/s", "Tb/s"]);
