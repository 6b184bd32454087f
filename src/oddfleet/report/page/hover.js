// Shows each line's value under the pointer, read back from its path. The page is whole without this.
function valueAt([low, high, isLog, prefix, unit], place) {
  const along = low + (high - low) * place;
  const value = isLog ? 10 ** along : along;
  return prefix + (prefix ? Math.round(value).toLocaleString("en") : Number(value.toPrecision(4))) + unit;
}

function add(parent, name, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(name), { className, textContent: text }));
}

for (const plot of document.querySelectorAll(".plot")) {
  const [x, y] = [JSON.parse(plot.dataset.x), JSON.parse(plot.dataset.y)];
  const lines = [...plot.querySelectorAll("[data-name]")].map((path) => ({
    path,
    points: [...path.getAttribute("d").matchAll(/([\d.]+) ([\d.]+)/g)].map(([, a, b]) => [a / 1000, 1 - b / 1000]),
  }));
  if (!lines.length) continue;
  const overlay = add(plot, "div", "overlay");
  plot.addEventListener("pointerleave", () => overlay.replaceChildren());
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const pointer = (event.clientX - box.left) / box.width;
    const nearest = (points, to) => points.reduce((a, b) => (Math.abs(b[0] - to) < Math.abs(a[0] - to) ? b : a));
    const [place] = nearest(lines.flatMap((line) => line.points), pointer);
    overlay.replaceChildren();
    add(overlay, "div", "rule").style.left = `${100 * place}%`;
    const tip = add(overlay, "div", place > 0.5 ? "tip left" : "tip");
    add(tip, "small", "", valueAt(x, place));
    for (const { path, points } of lines) {
      const [at, height] = nearest(points, place);
      if (Math.abs(at - place) > 0.02) continue;
      const row = add(tip, "div", "key");
      add(row, "i", "dots").style.cssText = path.style.cssText;
      add(row, "span", "", path.dataset.name);
      add(row, "b", "", valueAt(y, height));
    }
  });
}
