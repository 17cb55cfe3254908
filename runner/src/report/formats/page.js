"use strict";

const form = document.querySelector("#filters");
const fields = form.elements;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const backendOf = (element) => element.closest("[data-backend]").dataset.backend;
const cellOf = (item) => `${backendOf(item)} ${item.dataset.cell}`;
const textOf = (item) => (item.querySelector(".id")?.textContent ?? item.dataset.cell).toLowerCase();

// A word such as `attention/` names an operation, and must not find `sparse_attention/`.
const operations = new Set(all("#matrix tbody th").map((heading) => heading.textContent));
const finds = (word, text) =>
  word.includes("/") && operations.has(word.split("/")[0]) ? text.startsWith(word) : text.includes(word);

function filter() {
  const words = fields.text.value.toLowerCase().split(/\s+/);
  const isNamed = (item) => words.every((word) => finds(word, textOf(item)));
  const isOnBackend = (element) => [backendOf(element), ""].includes(fields.backend.value);
  const hasVerdict = (item) => !fields.verdict.value || item.classList.contains(fields.verdict.value);
  // The matrix keeps a geometry if the text names it, or one of its cases.
  const namedCells = new Set(all("#cases .item").filter(isNamed).map(cellOf));

  for (const section of all("main section")) {
    const items = all(".item", section);
    for (const item of items) {
      const named = isNamed(item) || (section.id === "matrix" && namedCells.has(cellOf(item)));
      item.hidden = !(named && isOnBackend(item) && hasVerdict(item));
    }
    const shown = items.filter((item) => !item.hidden).length;
    section.querySelector(".shown").textContent = shown < items.length ? `${shown} of ${items.length} shown` : "";
  }
  for (const group of all(".group")) {
    const [worst, ...others] = all(".item", group);
    group.hidden = worst.hidden && others.every((item) => item.hidden);
    for (const more of all(".more", group)) more.open = worst.hidden;
  }
  for (const column of all("#matrix [data-backend]")) column.hidden = !isOnBackend(column);
  for (const row of all("#matrix tbody tr")) row.hidden = !row.querySelector(".item:not([hidden])");
}

// Shares sort from the largest down, and words from A on. A second click reverses the order.
function sortBy(heading) {
  const body = document.querySelector("#cases tbody");
  const isShare = body.rows[0]?.cells[heading.cellIndex].classList.contains("share");
  const descending = heading.ariaSort ? heading.ariaSort === "ascending" : isShare;
  const keyed = [...body.rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return [isShare ? Number(text.replace("∞", "Infinity") || -1) : text, row];
  });
  keyed.sort(([a], [b]) => ((a > b) - (a < b)) * (descending ? -1 : 1));
  for (const [, row] of keyed) body.append(row);
  for (const other of all("#cases th")) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";
}

form.hidden = false;
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
// The fields are cleared only after this event.
form.addEventListener("reset", () => setTimeout(filter));
document.addEventListener("click", ({ target }) => {
  const chip = target.closest("#matrix .item");
  const heading = target.closest("#cases th");
  const link = target.closest("#cases a");
  if (chip) {
    [fields.text.value, fields.verdict.value, fields.backend.value] = [chip.dataset.cell, "", backendOf(chip)];
    filter();
    document.querySelector("#matrix").scrollIntoView();
  }
  if (heading) sortBy(heading);
  for (let own = link && document.querySelector(link.hash); own; own = own.parentElement.closest("details")) own.open = true;
});
filter();
