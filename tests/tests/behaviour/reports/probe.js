// Uses the page as a reader would, and returns what can be seen at each step.
(() => {
  const one = (selector) => document.querySelector(selector);
  const visible = (selector) => [...document.querySelectorAll(selector)].filter((item) => item.checkVisibility());
  const view = () => ({
    matrix: visible("#matrix .item").map((chip) => chip.classList[1]),
    cases: visible("#cases .item").length,
    failures: visible("#failures .item").length,
  });
  const filtered = (text, verdict, backend) => {
    for (const [name, value] of Object.entries({ text, verdict, backend })) one(`[name=${name}]`).value = value;
    one("#filters").dispatchEvent(new Event("input"));
    return view();
  };
  const page = {
    loaded: performance.getEntriesByType("resource").length,
    labels: visible(".finding dt").map((label) => label.textContent).filter((label) => label !== "or"),
    heat_is_drawn: visible(".finding path:not(.level0, .level1)").some((path) => path.getBBox().width > 0),
    by_text: filtered("attention/3q1kv-d8/", "", ""),
    by_backend: filtered("attention/5q1kv-d8/", "", "cpu"),
    by_verdict: filtered("", "bad", ""),
  };
  one("#matrix .item.bad").click();
  page.by_click = view();
  filtered("", "", "");
  one("#cases th:nth-child(4)").click();
  one("#cases th:nth-child(4)").click();
  const last = [...document.querySelectorAll("#cases .id")].at(-1);
  page.dearest = last.textContent;
  return { page, rerun: one(".rerun").textContent };
})()
