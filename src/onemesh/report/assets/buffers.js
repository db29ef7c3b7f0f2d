// Every rank's buffer at a step of a schedule, found by carrying out its moves on small numbers.

const FLIGHT = 600;

// A cell has a value, and a bit for each rank that has contributed to it.
function buffersAfter(script, count) {
  const buffers = script.given.map((row, rank) =>
    row.map((present, chunk) => (present ? { value: (rank + 1) * (chunk + 1), from: 1 << rank } : null)),
  );
  for (const moves of script.steps.slice(0, count)) {
    for (const [source, target, chunk, adds] of moves) {
      const [sent, own] = [buffers[source][chunk], buffers[target][chunk]];
      buffers[target][chunk] = adds ? { value: own.value + sent.value, from: own.from | sent.from } : sent;
    }
  }
  return buffers;
}

function stripe(cell, ranks) {
  const stops = range(ranks).map(
    (rank) =>
      `${cell.from & (1 << rank) ? hue(rank) : "transparent"} ${(100 * rank) / ranks}% ${(100 * (rank + 1)) / ranks}%`,
  );
  return `--stripe:linear-gradient(90deg,${stops})`;
}

// Room for the largest sum, with a gap on either side.
const cellWidth = (ranks) => (ranks > 5 ? 37 : 29);

function drawBuffers(name, script, step, small) {
  const [buffers, moves] = [buffersAfter(script, step), script.steps[step - 1] ?? []];
  const [ranks, chunks, ended] = [buffers.length, buffers[0].length, step >= script.steps.length];
  const cell = (held, rank, chunk) => {
    const promised = script.promised[rank][chunk];
    const arrival = moves.find((move) => move[1] === rank && move[2] === chunk);
    const states = {
      done: held && held.from === promised,
      added: arrival?.[3] === 1,
      copied: arrival?.[3] === 0,
      spent: ended && !promised,
    };
    return html(
      "td",
      {
        class: Object.keys(states)
          .filter((key) => states[key])
          .join(" "),
        style: held ? stripe(held, ranks) : undefined,
      },
      held?.value,
    );
  };
  const height = small || ranks > 8 ? 27 : ranks > 5 ? 36 : 48;
  const style = `--cell:${height}px;--digits:${height < 30 ? 12 : height < 40 ? 14 : 17}px`;
  return html(
    "div",
    { class: "buffers", "data-script": name, style },
    html(
      "table",
      { style: `min-width:${36 + chunks * cellWidth(ranks)}px` },
      html(
        "thead",
        {},
        html(
          "tr",
          {},
          html("th", {}, "rank"),
          range(chunks).map((chunk) =>
            html("th", { scope: "col" }, small || chunks > 4 ? `c${chunk}` : `chunk ${chunk}`),
          ),
        ),
      ),
      html(
        "tbody",
        {},
        buffers.map((row, rank) =>
          html(
            "tr",
            {},
            html("th", { scope: "row", style: `--colour:${hue(rank, 52)}` }, rank),
            row.map((held, chunk) => cell(held, rank, chunk)),
          ),
        ),
      ),
    ),
  );
}

// Each value flies from its sender's cell to its receiver's, which keeps its old look until it lands.
function fly(node, script, step) {
  const [before, rows] = [buffersAfter(script, step - 1), node.querySelector("tbody").rows];
  const origin = node.getBoundingClientRect();
  for (const [source, target, chunk, adds] of script.steps[step - 1] ?? []) {
    const [from, to] = [source, target].map((rank) => rows[rank].cells[chunk + 1].getBoundingClientRect());
    const stand = (held, text, more) =>
      node.appendChild(
        html(
          "div",
          {
            class: "parcel",
            "aria-hidden": true,
            style:
              `left:${to.left - origin.left + node.scrollLeft}px;top:${to.top - origin.top}px;width:${to.width}px;` +
              `height:${to.height}px;${held ? stripe(held, rows.length) : ""};${more}`,
          },
          text,
        ),
      );
    const [old, sent] = [before[target][chunk], before[source][chunk]];
    const cover = stand(old, old?.value, "outline:none;background-color:var(--faint)");
    const parcel = stand(
      sent,
      `${adds ? "+" : ""}${sent.value}`,
      `z-index:1;outline-color:${colour(adds ? "orange" : "blue")}`,
    );
    const path = { transform: [`translateY(${from.top - to.top}px)`, "none"] };
    parcel.animate(path, { duration: FLIGHT, easing: "ease-in-out" }).onfinish = () => {
      parcel.remove();
      cover.remove();
    };
  }
}
