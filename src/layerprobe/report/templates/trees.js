"use strict";

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// One sentence, with its gold arcs above the words and the predicted ones below.
function drawTree(tree, predicted) {
  const ruler = document.createElement("canvas").getContext("2d");
  ruler.font = `14px ${getComputedStyle(document.body).fontFamily}`;
  let width = 0;
  let centres = tree.words.map((word) => {
    const room = Math.max(ruler.measureText(word).width, 14) + 16;
    width += room;
    return width - room / 2;
  });
  if (tree.direction === "rtl") centres = centres.map((x) => width - x);

  const rise = ([a, b]) => 16 * Math.sqrt(Math.abs(a - b));
  const above = Math.max(0, ...tree.gold.map(rise)) + 4;
  const below = Math.max(0, ...predicted.map(rise)) + 4;
  const arc = (edge, y, sign, kind) => {
    const [from, to] = edge.map((index) => centres[index]);
    const bend = y + (sign * rise(edge) * 4) / 3;
    return svgElement("path", { d: `M${from} ${y}C${from} ${bend} ${to} ${bend} ${to} ${y}`, class: kind });
  };
  const key = ([a, b]) => `${Math.min(a, b)} ${Math.max(a, b)}`;
  const gold = new Set(tree.gold.map(key));
  return svgElement(
    "svg",
    { class: "tree", width, height: above + 24 + below, role: "img", "aria-label": tree.words.join(" ") },
    ...tree.gold.map((edge) => arc(edge, above, -1, "gold")),
    ...tree.words.map((word, index) => svgElement("text", { x: centres[index], y: above + 17 }, word)),
    ...predicted.map((edge) => arc(edge, above + 24, 1, gold.has(key(edge)) ? "right" : "wrong")),
  );
}
