// Marks findings as fair or not, keeps the marks in the browser, and saves and loads decisions.json.
const choices = [...document.querySelectorAll("[data-decision]")], VERSION = {{ decisions_version }};
const markOf = (choice) => choice.querySelector(":checked").value;
const say = (text) => (document.querySelector("#marks-said").textContent = text);
// Decisions on findings that this audit lacks. Saving keeps them, for a later model.
let others = {{ audit.other_decisions|tojson }};

// Two decisions are on one finding if they differ in nothing but the mark.
const identity = ({ class: name, aspect, masks, boxes, ...rest }) =>
  JSON.stringify([name, aspect, Object.entries(masks ?? boxes ?? {}).sort(), Object.keys(masks ?? boxes ?? {}).length ? "" : rest.name]);

function setMark(choice, value) {
  choice.querySelector(`[value="${value}"]`).checked = true;
}

function countMarks() {
  const waiting = choices.filter((choice) => "waiting" in choice.dataset), marked = choices.filter(markOf);
  const decided = waiting.filter(markOf).length, more = marked.length - decided;
  document.querySelector("#marks-count").textContent = waiting.length
    ? `${decided} of ${waiting.length} decided${more ? `, and ${more} more` : ""}`
    : `${marked.length} marked`;
}

function keepMarks(changed) {
  countMarks();
  try {
    for (const choice of changed) localStorage.setItem(`coe-mark-${choice.dataset.id}`, markOf(choice));
  } catch {
    say("This browser does not keep marks here, so save them before you leave.");
  }
}

function restoreMarks() {
  try {
    for (const choice of choices) {
      const kept = localStorage.getItem(`coe-mark-${choice.dataset.id}`);
      if (kept !== null) setMark(choice, kept);
    }
  } catch {} // `keepMarks` says so, once there is something to lose
  countMarks();
}

function saveMarks() {
  const marked = choices.filter(markOf).map((choice) => ({ ...JSON.parse(choice.dataset.decision), fair: markOf(choice) === "true" }));
  const decisions = [...marked, ...others], hadMarks = choices.some((choice) => !choice.querySelector('[value=""]').defaultChecked);
  if (!decisions.length && !hadMarks) return say("Nothing is marked, so nothing was saved.");
  const text = JSON.stringify({ format_version: VERSION, decisions }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: "decisions.json" }).click();
  say(`Decisions saved: ${decisions.length}. Audit again with --decisions=decisions.json.`);
}

async function loadMarks(file) {
  let stored = null;
  try {
    stored = JSON.parse(await file.text());
  } catch {} // reported below
  const isUsable = stored?.format_version <= VERSION && stored.decisions?.every?.((one) => typeof one?.fair === "boolean");
  if (!isUsable) return say(`${file.name} is not a file of decisions that this page can read.`);
  const byIdentity = new Map(choices.map((choice) => [identity(JSON.parse(choice.dataset.decision)), choice]));
  const here = stored.decisions.filter((one) => byIdentity.has(identity(one)));
  const elsewhere = stored.decisions.filter((one) => !here.includes(one));
  for (const one of here) setMark(byIdentity.get(identity(one)), one.fair);
  others = [...new Map([...others, ...elsewhere].map((one) => [identity(one), one])).values()];
  say(`Marks loaded: ${here.length}.` + (elsewhere.length ? ` Marks from another audit: ${elsewhere.length}. Saving keeps those, and --decisions matches them.` : ""));
  keepMarks(choices);
}

if (choices.length) {
  restoreMarks();
  const picker = document.querySelector("#marks-file");
  for (const choice of choices) choice.addEventListener("change", () => keepMarks([choice]));
  document.querySelector("button.save").addEventListener("click", saveMarks);
  document.querySelector("button.load").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => picker.files[0] && loadMarks(picker.files[0]).then(() => (picker.value = "")));
}
