// What every page does. A page that was mailed has no site around it, and loses only its links.
const site = window.SITE ?? { has: [], photos: [] }, root = document.documentElement.dataset.root;
const dialog = document.querySelector("dialog"), views = [];
const address = () => new URLSearchParams(location.hash.slice(1));

// Text only ever enters the page as text nodes.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The address holds the view. Changing it is the only way to change what is shown.
function go(changes, replace = false) {
  const wanted = new URLSearchParams([...address()].filter(([, value]) => value));
  for (const [key, value] of Object.entries(changes)) value ? wanted.set(key, value) : wanted.delete(key);
  history[replace ? "replaceState" : "pushState"](null, "", `${location.href.split("#")[0]}#${wanted}`);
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
  const link = photo ? element("a", { href: root + photo.page }, "Open its explanation") : "";
  dialog.querySelector("div").replaceChildren(shot.firstElementChild.cloneNode(true));
  dialog.querySelector("p").replaceChildren(shot.querySelector("img").alt, " ", link);
  dialog.querySelector("label").hidden = !shot.querySelector(".over");
  if (!dialog.open) dialog.showModal();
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
  for (const link of document.querySelectorAll("a[data-needs]"))
    if (!site.has.includes(link.dataset.needs)) link.removeAttribute("href");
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
    if (key) go({ [key]: target.value, shown: "" }, target.type === "search" && address().has(key));
  });
  document.addEventListener("click", ({ target }) => {
    if (target.closest(".shot")) go({ zoom: target.closest(".shot").id });
    else if (target === dialog || target.matches("dialog button")) go({ zoom: "" }, true);
  });
  dialog.addEventListener("cancel", () => go({ zoom: "" }, true));
  addEventListener("hashchange", show);
  addEventListener("beforeprint", () => document.querySelectorAll("img[loading]").forEach((image) => (image.loading = "eager")));
  show();
}
