// Saves what has been marked as fair or not, for `coe audit --decisions`.
document.addEventListener("click", ({ target }) => {
  if (!target.matches("button.save")) return;
  const decisions = [];
  for (const choice of document.querySelectorAll("[data-decision]")) {
    const { value } = choice.querySelector(":checked");
    if (value) decisions.push({ ...JSON.parse(choice.dataset.decision), fair: value === "true" });
  }
  const text = JSON.stringify({ format_version: {{ decisions_version }}, decisions }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: "decisions.json" }).click();
});
