const atlas = JSON.parse(document.getElementById("data").textContent);
const [all, one, count, list, more, missing] = ["all", "one", "count", "channels", "more", "missing"].map((id) => document.getElementById(id));
const PAGE = 36, ON_CARD = 6, SHOWN_MEANINGS = 4, THIN = 8;
const channels = atlas.layers.flatMap(([layer, size]) => Array.from({ length: size }, (_, channel) => ({ layer, channel })))
  .map((unit, number) => ({ ...unit, number, id: `${unit.layer}:${unit.channel}`, patches: atlas.patches[number], ...atlas.described[number] }));
const unspecific = new Set(atlas.unspecific), classes = new Map(Object.entries(atlas.classes));
const percent = (share) => `${Math.round(100 * share)}%`, tag = (text) => element("span", { className: "tag" }, text);

// Patches lie in script files, which a page may load without a server. Each calls `patchesLoaded`.
const loads = new Map();
function patchesLoaded(file, patches) { loads.get(file).resolve(patches); }
async function patchesOf(entry) {
  if (!atlas.folder) return [];
  const file = Math.floor(entry.number / atlas.perFile);
  if (!loads.has(file)) {
    const load = {};
    load.done = new Promise((resolve) => (load.resolve = resolve));
    loads.set(file, load);
    document.head.append(element("script", { src: `${atlas.folder}/${file}.js`, onerror: () => load.resolve([]) }));
  }
  return (await loads.get(file).done)[entry.number % atlas.perFile] ?? [];
}

function shade(packed) {
  const size = atlas.mapSize, cells = new ImageData(size, size), bits = atob(packed);
  for (let cell = 0; cell < size * size; cell++)
    cells.data[4 * cell + 3] = (bits.charCodeAt(cell >> 3) >> (7 - (cell & 7))) & 1 ? 0 : 140;
  const canvas = element("canvas", { width: size, height: size });
  canvas.getContext("2d").putImageData(cells, 0, 0);
  return canvas.toDataURL();
}

// Zoomed to the patch. Enlarged, it is the whole photo.
function figure(entry, [source, photo, mask, left, top, side], position, captioned) {
  const words = (entry.atoms?.[position] ?? []).map((row) => entry.meanings[row][0]).join(", ");
  const frame = element("span", { className: "frame" },
    element("img", { src: source, alt: `What ${entry.layer} channel ${entry.channel} responds to in ${photo}${words && `: ${words}`}` }),
    element("img", { className: "over", src: shade(mask), alt: "" }));
  frame.style.transform = `scale(${1 / side}) translate(${-100 * left}%, ${-100 * top}%)`;
  const shot = element("button", { className: "shot", id: `${entry.id}:${position}` }, frame);
  shot.dataset.photo = photo;
  return element("figure", {}, shot, captioned ? element("figcaption", {}, words) : "");
}

// The positions of the patches that have a meaning, which goes by its row.
const having = (entry, row) => entry.atoms.flatMap((rows, position) => (rows.includes(row) ? [position] : []));

// One group of patches for each word of the name, then for each kind without a word, and the rest.
function groups(entry) {
  const left = new Set(Array(entry.patches).keys()), taken = (all) => all.filter((position) => left.delete(position));
  const found = (entry.named ?? []).map((row) => {
    const all = having(entry, row);
    return [`${label(entry.meanings[row])}: ${all.length} of ${entry.patches}`, taken(all)];
  });
  for (const kind of entry.kinds ?? []) {
    const wordless = kind.filter((position) => left.has(position));
    if (wordless.length > 1 && wordless.length === kind.length) found.push([`A kind with no name: ${kind.length} of ${entry.patches}`, taken(kind)]);
  }
  return left.size ? [...found, [found.length ? "The others" : "", [...left]]] : found;
}

function shots(entry, positions, whole) {
  const place = element("div", { className: whole ? "shots large" : "shots three" });
  patchesOf(entry).then((patches) => {
    place.append(...positions.filter((i) => patches[i]).map((i) => figure(entry, patches[i], i, whole)));
    enlarge();
  });
  return place;
}

// What was searched for comes first. Otherwise each word of the name, or each kind, gets as many pictures.
function onCard(entry, stems) {
  const sought = (entry.meanings ?? []).flatMap((meaning, row) => (fits(label(meaning), stems) ? having(entry, row) : []));
  const kinds = groups(entry).map(([, positions]) => positions), each = ON_CARD / (entry.named?.length || Math.min(kinds.length, 3));
  return [...new Set([...sought, ...kinds.flatMap((positions) => positions.slice(0, each)), ...kinds.flat()])].slice(0, ON_CARD);
}

// "eye" finds "eyes" and the reverse; a number is a channel, and a layer's name is that layer.
const stem = (word) => word.replace(/ies$/, "y").replace(/(?<=[sxz]|[cs]h)es$|(?<=\w\w[^s])s$/, "");
const LAYER_NUMBER = /\b(?:layer|block|stage)s?[\s.]*(\d+)(?=$|[\s:·,])/;
function parse(text) {
  const names = atlas.layers.map(([name]) => name), split = (some) => some.split(/[\s:·,]+/);
  let rest = text.toLowerCase().replace(/["“”„'‘’«»]/g, " ");
  let layers = names.filter((name) => split(rest).includes(name.toLowerCase()));
  // "layer 11" is any layer whose name has that number, as "blocks.11" does.
  const numbered = !layers.length && rest.match(LAYER_NUMBER);
  if (numbered) [layers, rest] = [names.filter((name) => name.match(/\d+/)?.[0] === numbered[1]), rest.replace(LAYER_NUMBER, " ")];
  const words = split(rest).filter((word) => word && word !== "channel" && !layers.some((name) => name.toLowerCase() === word));
  const number = words.find((word) => /^\d+$/.test(word));
  return { layers: numbered || layers.length ? layers : names, number, stems: words.filter((word) => word !== number).map(stem) };
}
const fits = (text, stems) => stems.length > 0 && stems.every((part) => text.toLowerCase().split(/[\s-]+/).some((word) => stem(word).startsWith(part)));
const label = ([atom, , ...synonyms]) => [atom, ...synonyms].join(" = ");
const marked = (text, stems) => (fits(text, stems) ? element("mark", {}, text) : text);

// A word that is only near a channel's patches must end in the one sought: "sea" is not "seal" or "sea cliffs".
const isNear = (text, stems) => fits(text, stems) && stem(text.split(/[\s-]+/).at(-1)) === stems.at(-1);

// The name counts most, then the other words of its patches, then how near they are to the word.
function strength(entry, { layers, number, stems }) {
  if (!layers.includes(entry.layer) || (number && entry.channel !== Number(number))) return 0;
  if (!stems.length) return 1;
  const inName = (entry.named ?? []).some((row) => fits(label(entry.meanings[row]), stems));
  const shares = (entry.meanings ?? []).reduce((sum, meaning) => sum + meaning[1] * fits(label(meaning), stems), 0);
  const place = (entry.related ?? []).findIndex((text) => isNear(text, stems));
  return inName + shares + (place < 0 ? 0 : 1 / (place + 2));
}

function bars(meanings, stems) {
  return element("div", { className: "bars" }, ...meanings.flatMap((meaning) => {
    const bar = element("i", { className: "bar other" });
    bar.style.width = percent(meaning[1]);
    return [marked(label(meaning), stems), bar, percent(meaning[1])].map((part) => element("span", {}, part));
  }));
}

const title = (entry) => (entry.meanings ? entry.name ?? "unnamed" : "not described yet");
function tags(entry) {
  const texts = [
    entry.name && (entry.kinds ? `beats ${percent(entry.score)} of look-alikes` : `fits ${percent(entry.score)} of held-out patches`),
    entry.cpe != null && `CPE ${entry.cpe.toFixed(2)}`,
    entry.patches < THIN && (entry.patches ? `thin evidence: ${entry.patches} of 15 patches` : "no probe photo excites it"),
    unspecific.has(entry.number) && "leads for most photos",
  ];
  return texts.filter(Boolean).flatMap((text) => [" ", tag(text)]);
}

function card(entry, stems) {
  const link = element("a", { href: withChanges({ channel: entry.id, zoom: "" }) }, marked(title(entry), stems));
  const meanings = (entry.meanings ?? []).filter((meaning, row) => row < SHOWN_MEANINGS || entry.named.includes(row) || fits(label(meaning), stems));
  const near = entry.related?.find((text) => isNear(text, stems));
  return element("div", { className: "card channel" },
    element("h3", {}, link, " ", element("span", { className: "soft small" }, `${entry.layer} · ${entry.channel}`), ...tags(entry)),
    shots(entry, onCard(entry, stems), false), bars(meanings, stems),
    near && !meanings.some((meaning) => fits(label(meaning), stems)) ? element("p", { className: "soft small" }, `Its patches are near “${near}”, which is untested.`) : "");
}

function showOne(entry) {
  const users = [...classes].filter(([, [, numbers]]) => numbers.includes(entry.number));
  const links = (pages) => pages.flatMap(([name, page], position) => [position ? ", " : "", page ? element("a", { href: page }, name) : name]);
  const fed = new Map(site.photos.flatMap((photo) => photo.feeds).filter(([id]) => id === entry.id).map(([, ...concept]) => concept));
  one.replaceChildren(
    element("h1", {}, title(entry)),
    element("p", {}, `Channel ${entry.channel} of ${entry.layer}.`, ...tags(entry), " ", element("a", { href: withChanges({ channel: "", zoom: "" }) }, "Back to the list")),
    element("p", { className: "soft" }, "The parts of photos that it responds to most. Believe a word only if the pictures show it."),
    ...groups(entry).flatMap(([heading, positions]) => [heading && element("h2", {}, heading), shots(entry, positions, true)]),
    users.length ? element("p", {}, "It stands out for ", ...links(users.map(([name, [page]]) => [name, page])), ".") : "",
    fed.size ? element("p", { id: "feeds" }, "In the explained photos, it feeds the concepts ", ...links([...fed]), ".") : "",
    entry.meanings?.length ? element("div", { className: "card" }, element("h3", {}, "The words given to its patches"), bars(entry.meanings, [])) : "",
    ...explainedPhotos("channels", entry.id));
  scrollTo(0, 0);
}

function showAll(wanted) {
  const query = parse(wanted.get("search") ?? ""), sign = Number(wanted.get("order")), layer = wanted.get("layer");
  const ofClass = classes.get(wanted.get("class"))?.[1].map((number) => channels[number]);
  const rank = (entry) => (sign ? (entry.cpe == null ? 2 : sign * entry.cpe) : -strength(entry, query));
  const plain = (entry) => (ofClass ? 0 : entry.name ? 0 : entry.meanings ? 1 : 2);
  const matches = (ofClass ?? channels).filter((entry) => (!layer || entry.layer === layer) && strength(entry, query) > 0)
    .sort((a, b) => (a.patches < THIN) - (b.patches < THIN) || rank(a) - rank(b) || plain(a) - plain(b));
  const shown = Number(wanted.get("shown")) || PAGE;
  const described = Object.keys(atlas.described).length, unsearched = query.stems.length && described < channels.length;
  count.textContent = `Channels: ${matches.length}${unsearched ? `. Only ${described} of ${channels.length} have words so far; coe atlas describes the rest.` : ""}`;
  const unknown = [wanted.get("channel") && `channel “${wanted.get("channel")}”`, wanted.get("class") && !ofClass && `class “${wanted.get("class")}”`].find(Boolean);
  missing.hidden = !unknown;
  missing.textContent = `This atlas has no ${unknown}. Search for another below.`;
  if (unknown) matches.length = 0;
  count.hidden = Boolean(unknown);
  list.replaceChildren(...matches.slice(0, shown).map((entry) => card(entry, query.stems)));
  more.hidden = shown >= matches.length;
}

let drawn = null;
views.push((wanted) => {
  const view = JSON.stringify([...wanted].filter(([key]) => key !== "zoom"));
  if (view === drawn) return;
  drawn = view;
  const entry = channels.find(({ id }) => id === wanted.get("channel"));
  [all.hidden, one.hidden] = [Boolean(entry), !entry];
  (entry ? list : one).replaceChildren();
  entry ? showOne(entry) : showAll(wanted);
});
more.addEventListener("click", () => go({ shown: String(list.children.length + PAGE) }, true));
