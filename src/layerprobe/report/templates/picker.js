const data = JSON.parse(document.getElementById("picker-data").textContent);
const picker = document.getElementById("layer");
const classFilter = document.getElementById("class-filter");

// Children are appended as nodes or as text, never as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

const isolated = (text) => element("bdi", "", text);
const className = (index) => (index === null ? "–" : isolated(data.classes[index]));
const count = (rows) => rows.toLocaleString("en");
const hint = (text) => element("p", "hint", text);
const block = (kind, heading, ...content) => element("div", kind, element("h3", "", heading), ...content);
const wanted = (index) => data.classes[index].toLowerCase().includes(classFilter?.value.trim().toLowerCase() ?? "");

function table(headings, rows, kind = "") {
  const head = element("tr", "", headings.map((heading) => element("th", "", heading)));
  const body = rows.map(([first, ...rest]) =>
    element("tr", "", element("th", "", first), rest.map((cell) => element("td", "", cell))),
  );
  const box = element("div", "scroll tall", element("table", kind, element("thead", "", head), element("tbody", "", body)));
  box.tabIndex = 0;
  return box;
}

function classScores(layer) {
  if (!layer.scores.length) return null;
  const rows = layer.scores
    .filter(([index]) => wanted(index))
    .map(([index, support, precision, recall, f1, takenFor]) => [
      className(index),
      count(support),
      ...[precision, recall, f1].map((value) => value.toFixed(3)),
      className(takenFor),
    ]);
  return block("wide", "Scores by class", table(["Class", "Rows", "Precision", "Recall", "F1", "Most taken for"], rows));
}

function mistakes(layer) {
  if (!layer.matrix.length) return null;
  const rows = layer.mistakes
    .filter(([gold, predicted]) => wanted(gold) || wanted(predicted))
    .map(([gold, predicted, errors]) => [className(gold), className(predicted), count(errors)]);
  const cut = layer.mistakes.length < layer.mistakeKinds;
  return block(
    "",
    "Commonest confusions",
    layer.mistakeKinds ? table(["True", "Predicted", "Rows"], rows) : hint("No test row is wrong here."),
    cut ? hint(`The top ${layer.mistakes.length} of ${count(layer.mistakeKinds)} pairs; results.json has them all.`) : null,
  );
}

function matrix(layer) {
  const size = layer.matrix.length;
  if (!size) return null;
  const shown = layer.scores.slice(0, size);
  const box = table(
    ["", ...shown.map(([index]) => className(index))],
    layer.matrix.map((cells, row) => [className(shown[row][0]), ...cells.map((rows) => (rows ? count(rows) : "·"))]),
    size > 6 ? "matrix crowded" : "matrix",
  );
  box.classList.remove("tall");
  box.querySelectorAll("tbody td").forEach((cell, at) => {
    const [row, column] = [Math.floor(at / size), at % size];
    const share = layer.matrix[row][column] / Math.max(shown[row][1], 1);
    cell.style.background = `rgb(${row === column ? "86 180 233" : "230 130 30"} / ${0.75 * Math.sqrt(share)})`;
    cell.title = `${data.classes[shown[row][0]]} as ${data.classes[shown[column][0]]}: ${(100 * share).toFixed(1)}%`;
  });
  const cut = size < layer.scores.length ? ` These are the ${size} commonest of ${count(layer.scores.length)} classes.` : "";
  return block("", "Confusion matrix", box, hint(`Rows are the true classes and columns the predicted ones. Shading is the share of its row.${cut}`));
}

function slices(layer) {
  return [...new Set(layer.slices.map((slice) => slice.column))].map((column) => {
    const parts = layer.slices.filter((slice) => slice.column === column);
    const controlled = parts.some((slice) => slice.control);
    const guessed = parts.some((slice) => slice.baseline);
    const rows = parts.map((slice) => [
      isolated(slice.value),
      count(slice.rows),
      [slice.score, " ", element("span", "interval", slice.interval), ...(slice.belowChance ? [" ", element("span", "alert", "below chance")] : [])],
      ...(guessed ? [slice.baseline ?? "–"] : []),
      ...(controlled ? [slice.control ?? "–"] : []),
    ]);
    const headings = [isolated(column), "Rows", data.metric, ...(guessed ? ["Baseline"] : []), ...(controlled ? ["Control"] : [])];
    return block("wide", ["By ", isolated(column)], table(headings, rows, "narrow"));
  });
}

function tag({ gold, predicted }, at) {
  const wrong = !data.regression && predicted[at] !== gold;
  const [truth, guess] = [isolated(gold), isolated(predicted[at])];
  let content = wrong ? [element("s", "", guess), " ", truth] : [truth];
  if (data.regression) content = ["predicted ", guess, " · true ", truth];
  const node = element("span", wrong ? "tag wrong" : "tag", content);
  node.dir = "ltr";
  return node;
}

function thumbnails(at) {
  const cards = data.examples.map(({ thumbnail, segments: [{ text, rows }] }) => {
    const picture = Object.assign(element("img", ""), { src: `data:image/jpeg;base64,${thumbnail}`, alt: text });
    const [{ gold, predicted }] = rows;
    const wrong = !data.regression && predicted[at] !== gold;
    // Spelt out, since a label of one character cannot be read once it is struck out.
    const label = wrong ? element("span", "tag wrong", isolated(gold), ", taken for ", isolated(predicted[at])) : tag(rows[0], at);
    return element("figure", wrong ? "wrong" : "", picture, element("figcaption", "", label, element("bdi", "name", text)));
  });
  const key = [
    data.medium === "clip" ? "Each picture is a spectrogram: time runs to the right, pitch upward, and darker is louder." : "",
    data.regression ? "" : "True labels are under the pictures, and errors are shaded. " +
      "Errors at the best site were favoured, so these are worse than average.",
  ].join(" ");
  return block("", "Examples from the test set", hint(key), element("div", "thumbnails", cards));
}

function examples(at) {
  if (!data.examples.length) return null;
  if (data.medium && data.medium !== "input") return thumbnails(at);
  const lines = data.examples.map(({ direction, segments }) => {
    const tokens = segments.map(({ text, rows }) => {
      const words = element("span", "text", text);
      if (!rows.length) return words;
      const token = element("span", data.wholeTexts ? "token whole" : "token", words, rows.map((row) => tag(row, at)));
      token.classList.toggle("wrong", token.querySelector(".wrong") !== null);
      return token;
    });
    return Object.assign(element("p", "example", tokens), { dir: direction });
  });
  const noun = data.medium ?? "text";
  const key = `True labels are under the ${noun}. Errors are shaded, with the wrong prediction struck out. ` +
    `${data.medium ? "Inputs" : "Texts"} with errors at the best site were favoured, so these are worse than average.`;
  return block("", "Examples from the test set", data.regression ? null : hint(key), lines);
}

function trees(at) {
  if (!data.trees.length) return null;
  const drawings = data.trees.map((tree) =>
    Object.assign(element("div", "scroll example", drawTree(tree, tree.predicted[at])), { tabIndex: 0 }),
  );
  const key = "Gold arcs are above the words and predicted arcs below. Dashed arcs are wrong. Punctuation has none.";
  return block("", "Predicted trees", hint(key), drawings);
}

function show() {
  const at = Number(picker.value);
  const layer = data.layers[at];
  const scores = element("div", "columns", classScores(layer), mistakes(layer));
  const view = element("div", "", scores, matrix(layer), element("div", "columns", slices(layer)), examples(at), trees(at));
  document.getElementById("layer-view").replaceChildren(view);
}

picker.addEventListener("change", show);
classFilter?.addEventListener("input", show);
addEventListener("pageshow", show); // also after the browser restores the picker's last value
