// Draws the result in #data. Names from the model only ever become text nodes.
"use strict";

const MAX_UNFOLDED = 80;  // A larger graph opens with its scopes folded,
const MAX_OPENING = 24;  // but for the largest ones, as long as it then shows only so many items.
const MAX_CHILDREN = 48;  // More in one scope are folded in runs.
const MAX_LISTED = 200;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const HAS_ORIGINS = (data.texts ?? []).some((text) => text);  // A box then has a third line.
const WIDTH = 170, HEIGHT = HAS_ORIGINS ? 48 : 36, COLUMN = WIDTH + 22, ROW = HEIGHT + 22, MARGIN = 40;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.onclick = value; else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const short = (text, most) => (text.length > most ? "…" + text.slice(1 - most) : text);
const rounded = (x) => (x === 0 || (x >= 0.01 && x < 1e4) ? String(+x.toPrecision(3)) : x.toExponential(1));

// Boxes, in a tree of scopes: their modules or, where they have none, the slashes in their names.

const boxes = data.boxes.map(([site, name, op, attrs, runs, sources, operands, results, gradient, ...origin]) => {
  const [module, source, code] = origin.map((place) => data.texts[place]);
  return {site, name, op, attrs, runs, sources, operands, results, gradient, module, source, code,
          findings: [], readers: []};
});
const root = {name: "", children: [], inner: new Map()};
for (const box of boxes) {
  box.sources = box.sources.map((index) => boxes[index]);
  for (const source of box.sources) source.readers.push(box);
  box.words = [box.name, box.op, box.module, box.source, box.code,
               ...[...box.operands, ...box.results].map(([name]) => name)].join("\n").toLowerCase();
  const [path, mark] = box.module ? [box.module + ".", "."] : [box.name, "/"];
  let scope = root;
  for (let end = path.indexOf(mark, 1), depth = 0; end > 0 && depth < 32; end = path.indexOf(mark, end + 1), ++depth) {
    const name = path.slice(0, box.module ? end : end + 1);
    if (!scope.inner.has(name)) {
      scope.inner.set(name, {name, children: [], inner: new Map()});
      scope.children.push(scope.inner.get(name));
    }
    scope = scope.inner.get(name);
  }
  scope.children.push(box);
}

const membersOf = (item) => item.members ?? [item];
const scopes = [];  // Each before those inside it.

// A scope with one child gives way to that child.
function settled(item) {
  if (!item.children) return item;
  let children = item.children.map(settled);
  if (children.length === 1 && item !== root) return children[0];
  while (children.length > MAX_CHILDREN && boxes.length > MAX_UNFOLDED) {
    const length = Math.min(MAX_CHILDREN, Math.ceil(Math.sqrt(children.length)));
    const runs = [];
    for (let first = 0; first < children.length; first += length) {
      const run = children.slice(first, first + length);
      const name = `${run[0].first ?? run[0].name} … ${run.at(-1).last ?? run.at(-1).name}`;
      runs.push(run.length === 1 ? run[0] : {name, first: run[0].first ?? run[0].name,
        last: run.at(-1).last ?? run.at(-1).name, children: run, members: run.flatMap(membersOf)});
    }
    children = runs;
  }
  return Object.assign(item, {children, members: children.flatMap(membersOf)});
}

function enter(scope, around) {
  for (const child of scope.children) {
    child.scopes = around;  // The outermost first.
    if (!child.children) continue;
    child.folded = boxes.length > MAX_UNFOLDED;
    scopes.push(child);
    enter(child, [...around, child]);
  }
}
enter(settled(root), []);

let shownCount = root.children.length;
for (const scope of [...scopes].sort((a, b) => b.members.length - a.members.length)) {
  if (!scope.folded || scope.scopes.some((outer) => outer.folded)) continue;
  const isMost = scope.members.length > 0.8 * boxes.length;  // It would be all that there is to see.
  if (!isMost && shownCount + scope.children.length > MAX_OPENING) break;
  scope.folded = false;
  shownCount += scope.children.length - 1;
}

const bySite = new Map(boxes.filter((box) => box.site >= 0).map((box) => [box.site, box]));
const findings = [...data.faults.map((finding) => ({...finding, level: "fault"})),
                  ...data.warnings.map((finding) => ({...finding, level: "warning"}))];
for (const finding of findings) {
  finding.box = bySite.get(finding.site);
  finding.box?.findings.push(finding);
}
const trail = new Set(data.faults.flatMap((fault) => fault.path ?? [])
  .map((name) => name.replace(/ \(backward\)$/, "")));

const shownAs = (box) => box.scopes.find((scope) => scope.folded) ?? box;
const gradientOf = (item) => membersOf(item).reduce((most, box) => Math.max(most, box.gradient ?? 0), 0);
function levelOf(item) {
  const levels = membersOf(item).flatMap((box) => box.findings.map((finding) => finding.level));
  return ["fault", "warning"].find((level) => levels.includes(level)) ?? "";
}

// Colour goes with the logarithm of the gradient's norm.

const powers = boxes.filter((box) => box.gradient > 0).map((box) => Math.log10(box.gradient));
const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? 0));
const high = Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b), low)));
const shareOf = (norm) => Math.max(0, Math.min(1, (Math.log10(norm) - low) / (high - low)));
const shade = (share) => `hsl(${190 + 22 * share} ${60 + 25 * share}% ${96 - 34 * share}%)`;

// The graph, in rows from the inputs down. Each item lies just above its first reader.

let items = [], size = {width: 1, height: 1}, zoom = 1, chosen = null, matches = new Set();

function layOut() {
  items = [...new Set(boxes.map(shownAs))];
  const last = new Map(boxes.map((box, index) => [shownAs(box), index]));
  items.sort((a, b) => last.get(a) - last.get(b));
  for (const item of items) Object.assign(item, {above: new Set(), below: new Set(), height: 0});
  for (const box of boxes) {
    const to = shownAs(box);
    for (const from of box.sources.map(shownAs)) {
      if (from === to) continue;
      from.below.add(to);
      to.above.add(from);
    }
  }
  // Folding can close a cycle, whose upward edge has no say in the layout.
  const later = (item) => [...item.below].filter((other) => last.get(other) > last.get(item));
  const rows = [];
  for (const item of [...items].reverse()) {
    item.height = later(item).reduce((most, other) => Math.max(most, other.height + 1), 0);
    (rows[item.height] ??= []).push(item);
  }
  let left = 0, right = 0;
  for (const row of rows) {
    for (const item of row) {
      const readers = later(item).filter((other) => other.height === item.height - 1);
      item.x = readers.reduce((sum, other) => sum + other.x, 0) / Math.max(1, readers.length);
    }
    row.sort((a, b) => a.x - b.x || last.get(a) - last.get(b));
    let pushed = 0;
    row.forEach((item, index) => {
      const x = index > 0 ? Math.max(item.x, row[index - 1].x + COLUMN) : item.x;
      pushed += x - item.x;
      item.x = x;
    });
    for (const item of row) item.x -= pushed / row.length;
    left = Math.min(left, row[0].x);
    right = Math.max(right, row.at(-1).x);
  }
  for (const item of items) {
    item.x += WIDTH + MARGIN - left;
    item.y = MARGIN + (rows.length - 1 - item.height) * ROW;
  }
  size = {width: right - left + 2 * (WIDTH + MARGIN), height: (rows.length - 1) * ROW + 2 * MARGIN};
}

// An edge that skips rows swings out, so that it is not hidden behind the boxes between.
function curve(from, to) {
  const rows = Math.abs(from.height - to.height);
  if (to.height === from.height - 1) {
    const middle = (from.y + to.y) / 2;
    return `M${from.x} ${from.y + HEIGHT / 2}C${from.x} ${middle} ${to.x} ${middle} ${to.x} ${to.y - HEIGHT / 2}`;
  }
  const side = from.x + to.x >= size.width ? 1 : -1;
  const [start, end] = [from.x + side * WIDTH / 2, to.x + side * WIDTH / 2];
  const swing = side * (Math.max(side * start, side * end) + Math.min(110, 18 + 9 * rows));
  return `M${start} ${from.y}C${swing} ${from.y} ${swing} ${to.y} ${end} ${to.y}`;
}

function drawItem(item) {
  const gradient = gradientOf(item);
  const level = levelOf(item);
  // An exporter's name for a node says less than its op, its module and its line.
  const [label, ...notes] = item.members ? [item.name, `${counted(item.members.length, "node")}, click to unfold`]
    : item.module || item.source ? [item.op, item.module, item.source.split(/[/\\]/).at(-1)].filter((text) => text)
    : [item.name, item.op];
  item.element = svg("g", {
    class: `node ${item.members ? "scope" : ""} ${level}`, transform: `translate(${item.x} ${item.y})`,
    onclick: () => (item.members ? setFolded([item], false, item.members[0]) : choose(item, false)),
  },
  svg("title", {}, item.name),
  svg("rect", {x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: item.op === "input" ? 18 : 5,
               fill: gradient > 0 ? shade(shareOf(gradient)) : "#e7e5e2"}),
  [level ? "⚠ " + short(label, 18) : short(label, 23), ...notes.map((note) => short(note, 28))].map(
    (line, index) => svg("text", {y: 4.5 + 13 * (index - notes.length / 2)}, line)));
  return item.element;
}

function drawGraph() {
  layOut();
  const onTrail = new Set(boxes.filter((box) => trail.has(box.name)).map(shownAs));
  const edges = items.filter((item) => item.below.size > 0).map((from) =>
    svg("path", {class: "edge", d: [...from.below].map((to) => curve(from, to)).join("")}));
  const red = [...onTrail].flatMap((from) =>
    [...from.below].filter((to) => onTrail.has(to)).map((to) => curve(from, to)));
  byId("graph").replaceChildren(
    svg("g", {}, edges), svg("path", {class: "edge near", id: "near"}),
    svg("path", {class: "edge trail", d: red.join("")}), svg("g", {}, items.map(drawItem)),
    svg("rect", {id: "ring", rx: 9, width: 0, height: HEIGHT + 12}));
  byId("graph").setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
  setZoom(zoom);
  markMatches();
  markChosen();
  drawOutline();
}

function markMatches() {
  for (const item of items) item.element.classList.toggle("match", membersOf(item).some((box) => matches.has(box)));
}

function markChosen() {
  if (!chosen) return;
  const item = shownAs(chosen);
  fill(byId("ring"), {x: item.x - WIDTH / 2 - 6, y: item.y - HEIGHT / 2 - 6, width: WIDTH + 12}, []);
  byId("near").setAttribute("d", [...[...item.above].map((from) => curve(from, item)),
                                  ...[...item.below].map((to) => curve(item, to))].join(""));
}

const view = byId("view");
const centreOn = (x, y) => view.scrollTo(x * zoom - view.clientWidth / 2, y * zoom - view.clientHeight / 2);

function setZoom(wanted) {
  const x = (view.scrollLeft + view.clientWidth / 2) / zoom;
  const y = (view.scrollTop + view.clientHeight / 2) / zoom;
  zoom = Math.min(2.5, Math.max(0.05, wanted));
  fill(byId("graph"), {width: size.width * zoom, height: size.height * zoom}, []);
  centreOn(x, y);
}

function setFolded(some, folded, focus = chosen ?? boxes[0]) {
  for (const scope of some) scope.folded = folded;
  drawGraph();
  if (focus) centreOn(shownAs(focus).x, shownAs(focus).y);
}

function choose(box, scroll = true) {
  chosen = box;
  if (shownAs(box) !== box) setFolded(box.scopes, false);
  if (scroll) centreOn(box.x, box.y);
  markChosen();
  drawPanel(box);
}

// The side panels.

function findingCard(finding) {
  const loops = (finding.within ?? []).filter((caller) => "iteration" in caller)
    .map((caller) => `, iteration ${caller.iteration} of ${caller.node}`).reverse().join("");
  return html("button", {class: `card ${finding.level}`, onclick: () => finding.box && choose(finding.box)},
    html("b", {}, finding.kind.replaceAll("_", " ")),
    finding.op && html("span", {class: "soft"}, `${finding.node} (${finding.op})${loops}`),
    originOf(finding), finding.message);
}

const originOf = ({module, source, code}) => [
  module && html("span", {class: "soft"}, `in ${module}`),
  source && html("span", {class: "soft", title: source}, short(source, 40)), code && html("code", {}, code)];

function drawOutline() {
  const shown = scopes.filter((scope) => !scope.scopes.some((outer) => outer.folded));
  byId("outline").replaceChildren(html("div", {}, section(HAS_ORIGINS ? "Modules" : "Scopes", shown, (scope) => {
    const outer = scope.scopes.findLast((each) => scope.name.startsWith(each.name))?.name ?? "";
    return html("button", {class: `link ${levelOf(scope)}`, style: `padding-left: ${12 * scope.scopes.length}px`,
                           title: scope.name, onclick: () => setFolded([scope], !scope.folded, scope.members[0])},
      `${scope.folded ? "▸" : "▾"} ${scope.name.slice(outer.length).replace(/^\./, "")}`);
  })));
}

const linkTo = (box) => html("button", {class: "link", onclick: () => choose(box)}, box.name);

function section(heading, list, draw) {
  if (list.length === 0) return [];
  return [html("h3", {}, heading), ...list.slice(0, MAX_LISTED).map(draw),
          list.length > MAX_LISTED && html("p", {class: "soft"}, `and ${list.length - MAX_LISTED} more`)];
}

function statistics(label, [least, most, norm, zeros, nonFinite]) {
  const number = (text) => (text < 0 ? "−" : "") + rounded(Math.abs(text));
  return html("span", {}, html("span", {class: "soft", style: "display: inline"}, label + " "),
    `${number(least)} to ${number(most)}, norm ${number(norm)}`, zeros > 0 && `, ${counted(zeros, "zero")}`,
    nonFinite > 0 && html("span", {class: "wrong"}, `${nonFinite} not finite`));
}

const arrayCard = ([name, type, values, gradient, verdict]) => html("div", {class: "card"},
  html("b", {}, name), html("span", {class: "soft"}, type), statistics("values", values),
  gradient && statistics("gradient", gradient),
  verdict && html("span", {class: verdict === "wrong" ? "wrong" : "soft"}, `partner: ${verdict}`));

function drawPanel(box) {
  byId("panel").replaceChildren(html("div", {},
    html("h2", {}, box.name), html("div", {class: "soft"}, `${box.op} ${box.attrs}`),
    [box.module && html("div", {}, `in ${box.module}`), box.source && html("div", {}, box.source),
     box.code && html("code", {}, box.code)],
    box.runs > 1 && html("div", {class: "soft"}, `It ran ${box.runs} times. The arrays are those of the first.`),
    section("Findings", box.findings, (finding) => findingCard({...finding, module: "", source: "", code: ""})),
    section("Path to the result", box.findings.flatMap((finding) => finding.path ?? []), (name) => html("div", {}, name)),
    section("Operands", box.operands, arrayCard), section("Results", box.results, arrayCard),
    section("Reads", box.sources, linkTo), section("Read by", box.readers, linkTo),
    section("Lies in", box.scopes, (scope) =>
      html("button", {class: "link", onclick: () => setFolded([scope], true)}, `Fold ${scope.name}`))));
}

function search() {
  const words = byId("search").value.trim().toLowerCase();
  const found = words ? boxes.filter((box) => box.words.includes(words)) : [];
  const rank = (box) => (box.name.toLowerCase() === words ? 0 : box.name.toLowerCase().includes(words) ? 1 : 2);
  found.sort((a, b) => rank(a) - rank(b));
  matches = new Set(found);
  byId("matches").replaceChildren(html("div", {}, section(`${found.length} found`, found, linkTo),
    words && found.length === 0 && html("h3", {}, "Nothing found")));
  markMatches();
}

// The largest gradient at each depth.

function drawPlot() {
  const plot = byId("plot");
  const [left, right, top, bottom] = [52, plot.clientWidth - 16, 24, 108];
  const points = data.levels.map(([norm, index], depth) => ({
    box: boxes[index], x: left + (right - left) * depth / Math.max(1, data.levels.length - 1),
    y: bottom - (bottom - top) * shareOf(norm),
  })).filter((point) => point.box);
  const grid = [...new Set([low, Math.round((low + high) / 2), high])].flatMap((power) => {
    const y = bottom - (bottom - top) * (power - low) / (high - low);
    return [svg("line", {class: "grid", x1: left, x2: right, y1: y, y2: y}),
            svg("text", {x: left - 6, y: y + 3, "text-anchor": "end"}, `1e${power}`)];
  });
  const marked = new Map(points.filter(({box}) => levelOf(box)).reverse().map((point) => [point.box, point]));
  plot.replaceChildren(svg("g", {}, grid,
    svg("text", {x: left, y: 14}, "Largest gradient norm at each depth"),
    svg("text", {x: left, y: 123}, "inputs"),
    svg("text", {x: right, y: 123, "text-anchor": "end"}, `loss, at depth ${data.levels.length}`),
    svg("path", {class: "curve", d: points.map(({x, y}, index) => `${index ? "L" : "M"}${x} ${y}h0`).join("")}),
    [...marked.values()].map(({box, x, y}) => svg("circle", {class: levelOf(box), cx: x, cy: y, r: 4}))));
  plot.onclick = (event) => {
    const x = event.clientX - plot.getBoundingClientRect().left;
    if (points.length > 0) choose(points.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a)).box);
  };
}

// Start.

const {right, wrong, at_kink: atKink, cannot_tell: cannotTell} = data.verdicts;
document.title = `flatgrad check ${data.title}`;
byId("title").textContent = data.title;
byId("outcome").textContent = data.faults.length > 0 ? counted(data.faults.length, "fault") : "No fault";
byId("outcome").classList.toggle("fault", data.faults.length > 0);
byId("verdicts").textContent = `${counted(data.warnings.length, "warning")} · ${counted(bySite.size, "node")} · ` +
  `gradients: ${right} right, ${wrong} wrong, ${atKink} at a kink, ${cannotTell} cannot tell`;
byId("low").textContent = `1e${low}`;
byId("high").textContent = `1e${high}`;
byId("low").nextSibling.style.background = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(shade)})`;
byId("findings").append(html("div", {}, ...["fault", "warning"].map((level) =>
  section(`${level}s`, findings.filter((finding) => finding.level === level), findingCard))));
byId("panel").append(html("p", {class: "soft"}, "Click a node to see its operands and gradients."));

byId("fold").onclick = () => setFolded(scopes, true);
byId("unfold").onclick = () => setFolded(scopes, false);
byId("in").onclick = () => setZoom(zoom * 1.4);
byId("out").onclick = () => setZoom(zoom / 1.4);
byId("fit").onclick = () => setZoom(Math.min(1, view.clientWidth / size.width, view.clientHeight / size.height));
byId("search").oninput = search;
byId("search").onkeydown = (event) => {
  const found = [...matches];
  if (event.key === "Enter" && found.length > 0) choose(found[(found.indexOf(chosen) + 1) % found.length]);
};
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
};
view.onmousemove = (event) => { if (event.buttons === 1) view.scrollBy(-event.movementX, -event.movementY); };
view.addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  setZoom(zoom * (event.deltaY < 0 ? 1.15 : 1 / 1.15));
}, {passive: false});
window.onresize = drawPlot;

drawGraph();
drawPlot();
const first = findings.find((finding) => finding.box);
if (first) choose(first.box); else centreOn(size.width / 2, 0);
