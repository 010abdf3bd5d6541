"""The site in Chromium, opened from files as a reader opens it."""

import dataclasses
import re
import shutil
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote, urlparse

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments.language import entailment
from coe_experiments.pipelines.audit.decisions import read_decisions
from coe_experiments.reports.pages import class_page, concept_page
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests import toys
from tests.commands.shell import command
from tests.commands.test_export import dead_links
from tests.core import problems

TRAP = "<img src=x onerror='window.ran=1'></script>{{7*7}} & \"é\" #?/"
CLASSES = ["red", TRAP, "blue"]
CONCEPTS = [TRAP, *toys.CONCEPTS]


class Words:
    """Every other channel shows eyes, by a word that is far down its list."""

    name = key = "words"

    def describe(self, channels):
        for number, channel in enumerate(channels):
            rows = [
                [TRAP, f"fur {row % 4}", f"skin {row % 3}"] for row in range(len(channel.patches))
            ]
            rows[-1][2] = "eyes" if number % 2 else "tail"
            yield rows

    def caption(self, picture):
        return TRAP


@pytest.fixture(scope="module")
def built(tmp_path_factory, encoder):
    root = tmp_path_factory.mktemp("site")
    photos = [(toys.photo(seed % 3, seed), seed % 3) for seed in range(30)]
    backend = coe.CustomBackend(describer=Words(), captioner=Words())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entailment, "pretrained_entailment", lambda _: toys.entailment_of([]))
        run = coe.Run(root / "run", toys.classifier, encoder=encoder, class_names=CLASSES)
        fit, audit = run.fit(photos, CONCEPTS), run.audit()
        atlas = run.atlas(backend=backend)
        atlas.describe()
        explanations = run.explain_all(
            [(toys.photo(1, 99), 1), (toys.photo(0, 99), 2)], backend=backend
        )
    coe.write_explanations(explanations, run.workdir)
    coe.write_report(fit, run.workdir)
    coe.write_audit(audit, run.workdir)
    coe.write_atlas(atlas, run.workdir)
    return run.workdir, fit, audit, atlas, explanations


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    assert driver, "These tests need Chromium and its driver; .ci/run installs them."
    options = webdriver.ChromeOptions()
    for argument in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--window-size=1200,900",
    ):
        options.add_argument(argument)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


class Reader:
    def __init__(self, browser, folder):
        self.browser, self.folder, self.run = browser, folder, browser.execute_script

    def open(self, page, view=""):
        self.browser.get((self.folder / page).as_uri() + view)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return self.until(lambda: self.all(selector))[0]

    def until(self, condition):
        return WebDriverWait(self.browser, 20, 0.05).until(lambda _: condition())

    def style(self, selector, name):
        return self.one(selector).value_of_css_property(name)

    def emulate(self, **media):
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)

    @property
    def pages(self):
        """One of each kind."""
        photo = next((self.folder / "explanations").glob("0-*.html")).relative_to(self.folder)
        fixed = ["index.html", "audit.html", "report.html", "atlas.html", "explanations/index.html"]
        return [*fixed, class_page(TRAP), concept_page(TRAP), str(photo)]


@pytest.fixture
def reader(browser, built):
    yield Reader(browser, built[0])
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {})
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_links_and_pictures_lead_somewhere_and_text_stays_text(reader):
    for page in reader.pages:
        reader.open(page)
        links = reader.run(
            "return [...document.querySelectorAll('[href], [src]')].map(e => e.src ?? e.href)"
        )
        targets = {urlparse(link) for link in links if isinstance(link, str)}
        assert {target.scheme for target in targets} <= {"file", "data"}
        for target in (target for target in targets if target.scheme == "file"):
            path = Path(unquote(target.path))
            assert path.is_file(), f"{page} links to {path}"
            if re.fullmatch(r"[\w-]+", target.fragment):
                assert f'id="{target.fragment}"' in path.read_text()
        assert reader.run("return window.ran") is None and not reader.all("img[src=x]")
        assert TRAP in reader.one("main").text.replace(TRAP.lower(), TRAP)
        assert "Fingerprint" in reader.one("footer").text and "Photos" in reader.one("footer").text
        assert reader.browser.get_log("browser") == []


def test_from_the_verdict_to_a_channel_and_back(reader, built):
    reader.open("index.html")
    assert reader.one(".verdict").text == built[2].verdict
    reader.one(f'a[href="{class_page(TRAP)}"]').click()
    assert reader.all("[id^=finding-]")
    next(link for link in reader.all("a[href*=concept-]") if link.is_displayed()).click()
    assert reader.one("h1").text.startswith("The concept") and reader.all(".shot")
    reader.browser.back()
    reader.one("[data-photos] a").click()
    assert "What speaks for" in reader.one(".lead").text
    photo = reader.browser.current_url
    reader.one("#node0 a[href*='atlas.html']").click()
    assert reader.one("#one p").text.startswith("Channel") and reader.one("#one .shot")
    assert photo in [link.get_attribute("href") for link in reader.all("#one figure a")]
    reader.one("nav a").click()
    assert reader.browser.current_url.endswith("run/index.html")


@pytest.fixture
def review(browser, run, tmp_path):
    """An audit whose findings all look alike, open in the browser."""
    audit = run.audit(toys.write_photos(tmp_path / "photos", 20))
    alike = [dataclasses.replace(one, title="an area") for one in audit.findings]
    coe.write_audit(dataclasses.replace(audit, findings=alike), run.workdir)
    saving = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", saving)
    reader = Reader(browser, run.workdir)
    reader.open("audit.html")
    reader.run("localStorage.clear(); location.reload()")
    yield reader, audit
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {})
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def mark(reader, number, fair):
    choice = reader.one(f"#finding-{number} [value={str(fair).lower()}]")
    reader.run("arguments[0].scrollIntoView({block: 'center'})", choice)
    choice.click()


def marks(reader):
    script = (
        "return [...document.querySelectorAll('[data-decision] :checked')].filter(i => i.value)"
    )
    return dict(reader.run(script + ".map(i => [Number(i.name.slice(5)), i.value == 'true'])"))


@pytest.mark.usefixtures("no_bgr_check")
def test_findings_that_look_alike_are_marked_saved_loaded_and_decided(review, run, tmp_path):
    (reader, audit), saved = review, tmp_path / "decisions.json"
    idle = len(audit.findings) - 1
    assert [one.name for one in audit.undecided] == ["unnamed pattern"] * 3
    reader.one("button.save").click()
    assert "Nothing is marked" in reader.one("#marks-said").text and not saved.exists()

    wanted = {0: True, 1: False, 2: True, idle: True}
    for number, fair in wanted.items():
        reader.open("index.html")
        reader.open("audit.html", f"#finding-{number}")  # which unfolds one that was not followed
        mark(reader, number, fair)
    reader.browser.refresh()
    assert marks(reader) == wanted
    assert reader.one("#marks-count").text == "3 of 3 decided, and 1 more"
    reader.one("button.save").click()
    reader.until(saved.exists)
    assert len(read_decisions(saved)) == 4

    reader.run("localStorage.clear()")
    reader.browser.refresh()
    assert marks(reader) == {}
    reader.one("#marks-file").send_keys(str(run.workdir / "audit.json"))
    reader.until(lambda: "not a file of decisions" in reader.one("#marks-said").text)
    reader.one("#marks-file").send_keys(str(saved))
    reader.until(lambda: marks(reader) == wanted)
    reader.emulate(media="print")
    assert reader.one("#finding-1 :checked").is_displayed()

    model = "python:tests.toys:classifier"
    command(f"coe audit --workdir={run.workdir} --model={model} --decisions={saved}", True)
    decided = coe.Audit.load(run.workdir / "audit.json")
    said = {
        (one.class_name, one.title): one.fair for one in decided.findings if one.fair is not None
    }
    assert said == {
        (audit.findings[n].class_name, audit.findings[n].title): wanted[n] for n in wanted
    }
    assert [one.class_name for one in decided.suspects] == [audit.findings[1].class_name]


def test_a_phones_first_screen_has_the_verdict_and_its_pictures(review):
    reader, audit = review
    phone = {"width": 390, "height": 720, "deviceScaleFactor": 1, "mobile": False}
    reader.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    for page in ("audit.html", "index.html"):
        reader.open(page)
        shots = reader.all("#first-finding .shot")
        for shown in (reader.one(".verdict"), *shots, reader.one("#worst")):
            assert shown.rect["y"] + shown.rect["height"] < 660
        assert len(shots) == 4 and reader.one("#assumed").rect["y"] > shots[0].rect["y"]
        command_line = reader.one("#verdict .command")
        assert command_line.get_property("scrollWidth") <= command_line.get_property("clientWidth")
    assert "1 more to judge" in reader.one("main").text and reader.all("#finding-0 .shot")

    reader.one("#first-finding figure:nth-child(3) .shot").click()
    assert reader.one("dialog[open] img").size["width"] > 300
    assert audit.findings[0].class_name in reader.one("dialog[open] figcaption").text


def test_every_section_finding_and_confusion_of_an_audit_has_an_address(reader):
    reader.open("audit.html")
    assert reader.all("h2") and not reader.all("h2:not([id])")
    links = reader.run("return [...document.querySelectorAll('a[href^=\"#\"]')].map(a => a.hash)")
    assert all(reader.all(f'[id="{link[1:]}"]') for link in links)
    assert {
        f"#{one.get_attribute('id')}" for one in reader.all("[id^=finding-], [id^=errors-], h2")
    } <= set(links)
    reader.open(class_page(TRAP))
    assert not reader.all("[id^=finding-] img[loading]")  # which a printout may lack


def test_the_address_holds_the_atlas_view(reader):
    def state():
        values = [control.get_attribute("value") for control in reader.all("[data-key]")]
        return values, len(reader.all(".channel"))

    reader.open("atlas.html")
    everything = state()
    reader.one("[data-key=search]").send_keys("eye")
    found = state()
    assert found[1] == everything[1] / 2 == len(reader.all("mark"))
    assert all(mark.is_displayed() and mark.text == "eyes" for mark in reader.all("mark"))
    reader.browser.refresh()
    assert state() == found
    reader.browser.back()
    reader.until(lambda: state() == everything)
    for view, count in (
        ("#search=layer2+5", 1),
        ("#search=tails", 7),
        ("#layer=layer1", 6),
        ("#search=layer+2", 8),
        ("#search=%22tails%22", 7),
        ("#search=layer+11", 0),
    ):
        reader.open("atlas.html", view)
        reader.until(lambda count=count: state()[1] == count)
    reader.open(class_page(TRAP))
    reader.one('a[href*="#class="]').click()
    reader.until(lambda: TRAP in state()[0] and 0 < state()[1] < everything[1])


def test_thin_evidence_is_flagged_and_comes_last(reader):
    reader.open("atlas.html", "#order=-1")
    reader.run("channels[0].patches = 1; channels[0].cpe = 1; drawn = null; show()")
    thin = ["thin evidence" in card.text for card in reader.all(".channel")]
    assert thin == sorted(thin) and thin[-1] and not thin[0]


@pytest.mark.parametrize("kind", [3, 5, 7])
def test_a_picture_is_enlarged_by_keyboard_and_has_an_address(reader, kind):
    reader.open(reader.pages[kind])
    reader.one(".shot").send_keys(Keys.ENTER)
    assert reader.one("dialog[open] img").is_displayed()
    reader.browser.refresh()
    assert reader.one("dialog[open] p").text
    reader.browser.switch_to.active_element.send_keys(Keys.ESCAPE)
    reader.until(lambda: not reader.all("dialog[open]"))
    reader.one(".shot").click()
    reader.browser.back()
    reader.until(lambda: not reader.all("dialog[open]"))
    assert all(len(image.get_attribute("alt")) > 0 for image in reader.all(".shot img:not(.over)"))


def test_closing_a_picture_leaves_the_address_and_the_history_as_they_were(reader):
    reader.open("index.html")
    reader.open(class_page(TRAP), "#finding-0")
    address = reader.browser.current_url
    shot = reader.one(".shot")
    shot.click()
    picture, first = reader.one("dialog[open] img"), reader.browser.current_url
    widths = picture.get_property("naturalWidth"), shot.size["width"]
    assert picture.size["width"] == pytest.approx(max(widths), abs=1)
    reader.one("dialog [data-step='1']").click()
    assert reader.browser.current_url != first
    reader.browser.switch_to.active_element.send_keys(Keys.ARROW_LEFT)
    assert reader.browser.current_url == first
    reader.one("dialog .close").click()
    reader.until(lambda: reader.browser.current_url == address and not reader.all("dialog[open]"))
    reader.open(concept_page(TRAP))
    reader.one(".shot").click()
    assert "the model says" in reader.one("dialog[open] p").text
    reader.browser.switch_to.active_element.send_keys(Keys.ESCAPE)
    reader.until(lambda: "zoom" not in reader.browser.current_url)
    reader.browser.back()
    reader.until(lambda: reader.browser.current_url == address)


def test_a_concept_gets_one_judgement(reader, built):
    fit = built[1]
    for page in (class_page(TRAP), "report.html"):
        reader.open(page)
        hatched = reader.run(
            "return [...document.querySelectorAll('.wide > :last-child .bars a')].map(a =>"
            "[a.textContent, a.parentNode.nextElementSibling.querySelector('.poor') !== null])"
        )
        assert hatched or page == "report.html"
        assert all(poor != fit.evidence(name).reliable for name, poor in hatched)


def test_an_answer_outside_the_fitted_classes_gets_no_bars(browser, run, photos, tmp_path):
    run.fit(photos, toys.CONCEPTS, classes=["red", "green"])
    outside = run.explain(photos / "blue" / "000.png", chain=False)
    browser.get(coe.write_explanations([outside], tmp_path).as_uri())
    reader = Reader(browser, tmp_path)
    assert "not among the fitted classes" in reader.one(".lead").text
    assert not reader.all(".bars") and "prefers" not in reader.one("main").text
    reader.open("index.html")
    assert not reader.all(".searched .card")
    assert "neither audited nor fitted" in reader.one("#others").text


def test_a_search_says_how_much_of_the_atlas_has_words(reader):
    reader.open("atlas.html", "#search=cat")
    assert reader.one("#count").text == "Channels: 0"
    reader.run("delete atlas.described[0]; drawn = null; show()")
    assert "Only 13 of 14 have words" in reader.one("#count").text


@pytest.mark.parametrize("view", ["#channel=layer9:1", "#class=teapot"])
def test_an_unknown_channel_or_class_gets_a_message(reader, view):
    reader.open("atlas.html", view)
    reader.until(lambda: view.partition("=")[2] in reader.one("#missing").text)
    assert not reader.all(".channel")
    reader.one("[data-key=search]").send_keys("eye")
    assert reader.all(".channel") and not reader.one("#missing").is_displayed()


def test_the_circuit_leads_to_concepts_and_a_channel_back_to_its_search(reader):
    reader.open(reader.pages[-1])
    assert len(reader.all(".graph g > a[href]")) == len(reader.all(".graph g"))
    assert reader.all(".graph a[href*='class-']")
    fed = reader.run("return site.photos.flatMap(photo => photo.feeds)")
    for channel, concept, page in fed[:1]:
        reader.open("atlas.html", f"#channel={channel}")
        assert concept in reader.one(f'#feeds a[href="{page}"]').text
    assert fed
    reader.open("atlas.html", "#search=eye")
    reader.one(".channel h3 a").click()
    reader.one("#one p a").click()
    reader.until(lambda: reader.all(".channel mark"))


def test_a_term_is_defined_where_it_stands(reader):
    reader.open("atlas.html")
    while "term" not in reader.browser.switch_to.active_element.get_attribute("class"):
        reader.browser.switch_to.active_element.send_keys(Keys.TAB)
    assert "small detectors" in reader.one(".meaning").text
    below = reader.one("[data-key=search]").location
    reader.run("document.activeElement.blur()")
    assert reader.one("[data-key=search]").location == below  # so the next tap finds its mark


def test_phone_width_and_dark_mode(reader):
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    reader.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    reader.emulate(features=[{"name": "prefers-color-scheme", "value": "dark"}])
    for page in reader.pages:
        reader.open(page)
        assert reader.run("return document.documentElement.scrollWidth") <= 390, page
        ground, ink = (
            int(re.search(r"\d+", reader.style("body", name))[0])
            for name in ("background-color", "color")
        )
        assert ground < 50 and ink > 200
    assert reader.run("return 13 * document.querySelector('.graph').getScreenCTM().a") > 11


def test_print_keeps_the_bars_the_folded_parts_and_the_file_names(reader):
    reader.emulate(media="print")
    reader.open(reader.pages[-1])
    assert reader.style(".bars .bar", "print-color-adjust") == "exact"
    assert "gradient" in reader.style(".bar.poor", "background-image")
    assert not reader.one("nav").is_displayed() and reader.one(".meaning").is_displayed()
    name = "return getComputedStyle(document.querySelector('.shot[data-photo]'), '::after').content"
    assert reader.one(".shot[data-photo]").get_attribute("data-photo") in reader.run(name)
    folded = len(reader.all("details:not([open])"))
    for event, expected in (("beforeprint", 0), ("afterprint", folded)):
        reader.run(f"dispatchEvent(new Event('{event}'))")
        assert len(reader.all("details:not([open])")) == expected < folded + 1 > 1


@pytest.mark.parametrize("kind", [1, 7])
def test_a_mailed_page_has_its_pictures_and_no_dead_link(reader, tmp_path, kind):
    shutil.copy(reader.folder / reader.pages[kind], tmp_path / "mailed.html")
    reader.open(tmp_path / "mailed.html")
    assert reader.run(
        "return document.images.length > 3 && [...document.images].every(i => i.naturalWidth)"
    )
    assert not reader.all("a[href]:not([href^='#'])")
    reader.browser.get_log("browser")  # it has looked for the site


def test_a_part_that_is_out_of_date_leaves_the_overview(built, tmp_path):
    workdir = shutil.copytree(built[0], tmp_path / "run")
    renamed = coe.Run(workdir, toys.classifier, class_names=toys.CLASSES)
    renamed.extract()
    overview = (workdir / "index.html").read_text()
    assert "No verdict" in overview and "The fit is out of date" in overview
    assert dead_links(workdir) == [] and not list(workdir.glob("site/class-*"))


def test_results_written_to_another_folder_make_a_site_there(built, tmp_path):
    _, fit, audit, atlas, explanations = built
    coe.write_audit(audit, tmp_path), coe.write_report(fit, tmp_path)
    coe.write_atlas(atlas, tmp_path), coe.write_explanations(explanations, tmp_path)
    for page in ("index.html", "audit.html", "atlas.html"):
        assert "Out of date" not in (tmp_path / page).read_text()
    assert (tmp_path / "audit.html").read_bytes() == (built[0] / "audit.html").read_bytes()
    assert (
        dead_links(tmp_path) == []
        and audit.verdict.split(":")[0] in (tmp_path / "index.html").read_text()
    )


def test_the_best_of_some_classes_is_not_called_the_prediction(built, tmp_path):
    fit = dataclasses.replace(built[1], settings=built[1].settings | {"model_classes": 1000})
    assert "Best of 3: " in coe.write_report(fit, tmp_path).read_text()


def test_results_show_themselves_in_a_notebook(built):
    _, *results, explanations = built
    for result in [*results, explanations[0]]:
        assert repr(result).startswith(f"<{type(result).__name__} of ")
        assert "<img src=x" not in result._repr_html_() and len(result._repr_html_()) > 300
        frame = result.table().to_pandas()
        assert frame.shape == (len(result.table()), len(result.table()[0]))


def test_a_sweeps_page_names_its_best_setting_and_sorts(browser, tmp_path):
    case = problems.make()
    np.savez(tmp_path / "a.npz", **case._asdict(), classes=["a", "b", "c", TRAP])
    given = f"coe fit --arrays={tmp_path}/a.npz --workdir={tmp_path} --seed=0,1"
    command(f"{given} --preset=default,paper")
    command(f"{given} --preset=paper --solver=adam --steps=20")
    reader = Reader(browser, tmp_path)
    reader.open("fits/results.html")
    fits = [coe.ConceptFit.load(path) for path in (tmp_path / "fits").glob("*/model.npz")]
    remainders = defaultdict(list)
    for fit in fits:
        setting = "preset={preset} solver={solver}".format(**fit.settings)
        remainders[setting].append(fit.metrics["summary"]["median_remainder"])
    assert reader.one(".verdict code").text == min(remainders, key=lambda s: sum(remainders[s]))
    assert [title.text for title in reader.all("h2")[:2]] == ["By preset", "By solver"]
    assert len(reader.all("details svg")) == 2  # the loss curves

    headings = reader.all(".sorted")[0].find_elements("css selector", "th")
    column = [heading.get_attribute("textContent") for heading in headings].index("seconds")
    for _ in range(2):
        headings[column].click()
    seconds = [float(cell.text) for cell in reader.all(f".sorted td:nth-child({column + 1})")[:6]]
    assert seconds == sorted(seconds, reverse=True) and seconds[-1] > 0
    reader.one(".verdict a").click()
    assert TRAP in reader.one("details[open] table").text and not reader.run("return window.ran")
