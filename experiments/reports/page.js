// What every page does. A page that was mailed has no site around it, and loses only its links.
const site = window.SITE ?? { photos: [] }, root = document.documentElement.dataset.root;
const dialog = document.querySelector("dialog"), views = [];
const address = () => new URLSearchParams(location.hash.slice(1));

// Text only ever enters the page as text nodes.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The address holds the view. Changing it is the only way to change what is shown.
function withChanges(changes) {
  const kept = location.hash.slice(1).split("&").filter((part) => part && !(part.split("=")[0] in changes));
  const added = new URLSearchParams(Object.entries(changes).filter(([, value]) => value));
  return `#${[...kept, String(added)].filter(Boolean).join("&")}`;
}
function go(changes, replace = false) {
  const state = replace ? history.state : { enlarged: "zoom" in changes };
  history[replace ? "replaceState" : "pushState"](state, "", location.href.split("#")[0] + withChanges(changes));
  show();
}

function show() {
  const wanted = address();
  for (const control of document.querySelectorAll("[data-key]"))
    if (control.value !== (wanted.get(control.dataset.key) ?? "")) control.value = wanted.get(control.dataset.key) ?? "";
  for (const view of views) view(wanted);
  enlarge();
}

function enlarge() {
  const shot = document.getElementById(address().get("zoom"));
  if (!shot?.matches(".shot")) return dialog.close();
  const photo = site.photos.find((known) => shot.dataset.photo && `/${shot.dataset.photo}`.endsWith(`/${known.name}`));
  const link = photo ? element("a", { href: root + photo.page }, `The model says “${photo.prediction}”: see why`) : "";
  const frame = shot.firstElementChild.cloneNode(true), picture = frame.querySelector("img");
  // At its own size, unless the page shows it larger. An edit has to be seen closely, and with its answer.
  const trial = shot.closest(".trial"), answer = trial && shot.nextElementSibling.cloneNode(true);
  picture.loading = "eager";
  picture.onload = () => (frame.style.width = trial ? "100%" : `${Math.max(picture.naturalWidth, shot.offsetWidth)}px`);
  picture.onload();
  dialog.querySelector("div").replaceChildren(frame, answer ?? "");
  dialog.querySelector("p").replaceChildren(picture.alt, " ", link);
  dialog.querySelector("label").hidden = !shot.querySelector(".over");
  if (!dialog.open) dialog.showModal();
}

// What an address points to may lie in a folded part.
function unfoldTarget(wanted) {
  const target = !wanted.has("zoom") && document.getElementById(location.hash.slice(1));
  const folded = target && target.closest("details:not([open])");
  if (!folded) return;
  folded.open = true;
  target.scrollIntoView();
}

// Closing undoes the step of the history that opening took.
const shrink = () => (history.state?.enlarged ? history.back() : go({ zoom: "" }, true));

function step(by) {
  const shots = [...document.querySelectorAll(".shot")].filter((shot) => shot.checkVisibility());
  const next = shots[shots.findIndex((shot) => shot.id === address().get("zoom")) + by];
  if (next) go({ zoom: next.id }, true);
}

// Paper cannot be unfolded, and loads nothing later.
function beforePrint() {
  document.querySelectorAll("img[loading]").forEach((image) => (image.loading = "eager"));
  const folded = document.querySelectorAll("details:not([open])");
  folded.forEach((part) => (part.open = true));
  addEventListener("afterprint", () => folded.forEach((part) => (part.open = false)), { once: true });
}

// The explained photos that have this class, concept or channel.
function explainedPhotos(kind, name) {
  const photos = site.photos.filter((photo) => photo[kind].includes(name));
  if (!photos.length) return [];
  const figures = photos.slice(0, 60).map((photo) => element("figure", {},
    element("a", { href: root + photo.page, className: "frame" },
      photo.picture ? element("img", { src: root + photo.picture, alt: photo.name, loading: "lazy" }) : photo.name),
    element("figcaption", {}, photo.caption)));
  const title = photos.length > 60 ? `60 of ${photos.length} explained photos` : "Explained photos";
  return [element("h2", {}, title), element("div", { className: "shots" }, ...figures)];
}

function start() {
  if (!window.SITE) for (const link of document.querySelectorAll("a[data-site]")) link.removeAttribute("href");
  for (const place of document.querySelectorAll("[data-photos]"))
    place.append(...explainedPhotos(place.dataset.photos, place.dataset.name));
  document.querySelectorAll(".shot").forEach((shot, number) => (shot.id ||= `picture-${number}`));
  const searched = [...document.querySelectorAll(".searched > *")];
  views.push((wanted) => {
    const query = (wanted.get("search") ?? "").trim().toLowerCase();
    for (const item of searched) item.hidden = !item.textContent.toLowerCase().includes(query);
  });
  // A search is one step of the history, however many letters it has.
  document.addEventListener("input", ({ target }) => {
    const key = target.dataset.key;
    if (key) go({ class: address().get("class") && document.querySelector("[data-key=class]").value, [key]: target.value, shown: "", channel: "" }, target.type === "search" && address().has(key));
  });
  document.addEventListener("click", ({ target }) => {
    if (target.closest(".shot")) go({ zoom: target.closest(".shot").id });
    else if (target.dataset.step) step(Number(target.dataset.step));
    else if (target === dialog || target.matches("dialog .close")) shrink();
  });
  dialog.addEventListener("cancel", shrink);
  dialog.addEventListener("keydown", ({ key }) => step({ ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0));
  addEventListener("hashchange", show);
  views.push(unfoldTarget);
  addEventListener("beforeprint", beforePrint);
  show();
}
