function draw(chart) {
  if (chart.data) return;
  const figure = JSON.parse(chart.nextElementSibling.textContent);
  Plotly.newPlot(chart, figure.data, figure.layout, { responsive: true, displaylogo: false, showSendToCloud: false });
  chart.on("plotly_click", ({ points }) => points[0].customdata && (location.hash = points[0].customdata));
}

// A long run draws its charts as they come into view.
const watcher = new IntersectionObserver(
  (seen) => seen.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "1000px" },
);
document.querySelectorAll(".plot").forEach((plot) => watcher.observe(plot));
document.querySelectorAll(".chart").forEach((chart, index) => (index < 16 ? draw(chart) : watcher.observe(chart)));
addEventListener("beforeprint", () => document.querySelectorAll(".chart, .plot").forEach(draw));

async function unpack({ target }) {
  const section = target.querySelector(":scope > [data-packed]");
  if (!section) return;
  const bytes = Uint8Array.from(atob(section.dataset.packed), (letter) => letter.charCodeAt(0));
  delete section.dataset.packed;
  section.innerHTML = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
  section.querySelectorAll(".chart").forEach(draw);
}
addEventListener("toggle", unpack, true);

function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  const trial = target?.closest("details") ?? target?.querySelector("details");
  if (trial) trial.open = true;
}
addEventListener("hashchange", openTarget);
openTarget();
