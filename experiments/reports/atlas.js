const { pictures, channels, mapSize } = JSON.parse(document.getElementById("data").textContent);
const [search, layer, order, count, list, more] =
  ["search", "layer", "order", "count", "channels", "more"].map((id) => document.getElementById(id));
const PAGE = 48, SIDE = 112, SHOWN_MEANINGS = 6;
let matches = [];

// Text only ever enters the page as text nodes.
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function patch([index, packed], atoms = []) {
  const [name, source] = pictures[index];
  const canvas = Object.assign(element("canvas", ""), { width: SIDE, height: SIDE });
  canvas.title = `${atoms.join(", ")}\n${name}`.trim();
  const shade = Object.assign(element("canvas", ""), { width: mapSize, height: mapSize });
  const cells = new ImageData(mapSize, mapSize), bits = atob(packed);
  for (let cell = 0; cell < mapSize * mapSize; cell++)
    cells.data[4 * cell + 3] = (bits.charCodeAt(cell >> 3) >> (7 - (cell & 7))) & 1 ? 0 : 175;
  shade.getContext("2d").putImageData(cells, 0, 0);
  const image = Object.assign(new Image(), { src: source });
  image.onload = () =>
    [image, shade].forEach((sheet) => canvas.getContext("2d").drawImage(sheet, 0, 0, SIDE, SIDE));
  return canvas;
}

function bars(meanings, largest) {
  return element("div", "bars", ...meanings.flatMap(([atom, probability, synonyms]) => {
    const bar = element("i", "bar");
    bar.style.width = `${(100 * probability) / largest}%`;
    const label = [atom, ...synonyms].join(" = ");
    return [label, bar, `${Math.round(100 * probability)}%`].map((part) => element("span", "", part));
  }));
}

function card(entry) {
  const status = !entry.described ? "not described yet"
    : entry.cpe === null ? "no probe image excites it" : `CPE ${entry.cpe.toFixed(2)}`;
  const title = element("h3", "", entry.described ? `${entry.name ?? "unnamed"} ` : "",
    element("span", "soft small", `${entry.layer} · ${entry.channel} `), element("span", "tag", status));
  if (entry.name) title.append(" ", element("span", "tag", `fits ${Math.round(100 * entry.score)}%`));
  if (entry.unspecific) title.append(" ", element("span", "tag", "unspecific"));
  const patches = element("div", "patches", ...entry.patches.map((p, i) => patch(p, entry.atoms[i])));
  const largest = entry.meanings[0]?.[1], rest = entry.meanings.slice(SHOWN_MEANINGS);
  const node = element("div", "card channel", title, patches);
  node.append(bars(entry.meanings.slice(0, SHOWN_MEANINGS), largest));
  if (rest.length)
    node.append(element("details", "small", element("summary", "", `${rest.length} more`), bars(rest, largest)));
  return node;
}

function strength(entry, query) {
  if (!query || String(entry.channel) === query) return 1;
  return entry.meanings.reduce((sum, [atom, probability, synonyms]) =>
    sum + probability * [atom, ...synonyms].some((text) => ` ${text}`.includes(` ${query}`)),
    Number(` ${entry.name ?? ""}`.includes(` ${query}`)));
}

function showMore() {
  const shown = list.children.length;
  list.append(...matches.slice(shown, shown + PAGE).map(card));
  more.hidden = list.children.length >= matches.length;
}

function update() {
  const query = search.value.trim().toLowerCase(), sign = Number(order.value);
  const rank = (entry) => (sign ? (entry.cpe === null ? 2 : sign * entry.cpe) : -strength(entry, query));
  matches = channels
    .filter((entry) => (!layer.value || entry.layer === layer.value) && strength(entry, query) > 0)
    .sort((a, b) => rank(a) - rank(b) || b.described - a.described);
  count.textContent = `${matches.length} channels`;
  list.replaceChildren();
  showMore();
}

// A link such as atlas.html#layer=layer4&search=dog opens that view.
const wanted = new URLSearchParams(location.hash.slice(1));
for (const control of [search, layer, order]) {
  control.value = wanted.get(control.id) ?? control.value;
  control.addEventListener("input", update);
}
more.addEventListener("click", showMore);
update();
