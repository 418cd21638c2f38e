// Uses the report as a reader would, and only through what it shows. See page_test.py.
(() => {
  const failures = [];
  const expect = (holds, what) => holds || failures.push(what);
  window.onerror = (message) => { failures.push(message); document.title = failures.join("; "); };
  const one = (selector) => document.querySelector(selector);
  const all = (selector) => [...document.querySelectorAll(selector)];
  const click = (element) => element.dispatchEvent(new MouseEvent("click", {bubbles: true}));
  const count = () => all(".node").length;
  const search = (words) => {
    one("#search").value = words;
    one("#search").dispatchEvent(new Event("input"));
    one("#search").dispatchEvent(new KeyboardEvent("keydown", {key: "Enter"}));
  };
  const lies = (inner, outer) => {
    const [a, b] = [inner, outer].map((element) => element.getBoundingClientRect());
    return a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1 && a.bottom <= b.bottom + 1;
  };
  const expectReadable = (when) => {
    expect(count() < 150, `${when}, it shows ${count()} items`);
    const places = all(".node rect").map((rect) => rect.getBoundingClientRect());
    const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    expect(!places.some((a) => places.some((b) => meet(a, b))), `${when}, boxes overlap`);
    const spilt = all(".node text").find((text) => !lies(text, text.parentNode.querySelector("rect")));
    expect(!spilt, `${when}, ${spilt?.textContent} leaves its box`);
  };

  expect(one("#outcome").textContent === "1 fault", "the outcome");
  expect(one("#panel h2").textContent === known.hostile, "the faulty node's name is not text");
  expect(all("img").length === 0, "a name became an element");
  expect(all(".node.fault").length === 1 && lies(one(".node.fault"), one("#view")), "the fault is out of sight");
  expect(one("#plot .curve").getAttribute("d").split("L").length > 1000, "the plot");
  expectReadable("at first");
  if (known.kind === "modules") {
    expect(one("#findings code").textContent === known.hostile, "the finding's line is not text");
    expect(one("#panel").textContent.includes(`${known.hostile}.py:7`), "the node's source");
    expect(one("#panel").textContent.includes("in net.stages.10.0"), "the node's module");
    const stage = all("#outline button").find((button) => button.title === "net.stages.3");
    const before = count();
    click(stage);
    expect(count() === before + 29, "a stage unfolds into its blocks");
    search("net.py:12");
    expect(one("#matches h3").textContent === `${known.nodes / 5} found`, "the search for a line");
  }

  click(one("#unfold"));
  expect(count() === known.nodes, "unfolding shows every node");
  click(one("#fold"));
  const folded = count();
  expectReadable("folded");
  click(one(".node.scope"));
  expect(count() > folded, "a click unfolds a scope");

  search("n2502");
  expect(one("#panel h2").textContent.endsWith("n2502"), "the search for a node");
  expect(one("#panel").textContent.includes("partner: right"), "its verdict");
  expect(lies(one("#ring"), one("#view")), "it is out of sight");
  expectReadable("after a search");
  expect(performance.getEntriesByType("resource").length === 0, "the page loaded something");
  document.title = failures.join("; ") || "passed";
})();
