"""The files that a user can add to an audit: subjects, metadata and decisions."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
from coe_experiments.cues.checks.region import Region
from coe_experiments.cues.masks import box_mask
from coe_experiments.cues.trial import Outcome
from coe_experiments.inputs.metadata import read_metadata
from coe_experiments.inputs.subjects import Boxes, check_scale, read_subjects
from coe_experiments.pipelines.audit.decisions import UserDecision, read_decisions, with_decisions
from coe_experiments.pipelines.audit.findings import Case, Finding
from PIL import Image

DECISION = {"class": "a", "name": "colours", "aspect": "palette", "masks": {}, "fair": True}


@pytest.fixture
def listed(tmp_path):
    names = ["cat/é 1.jpg", "cat/2.jpg", "dog/2.jpg"]
    return [SimpleNamespace(name=name, path=tmp_path / "photos" / name) for name in names]


@pytest.mark.parametrize(
    "text",
    [
        "image,left,top,right,bottom\né 1.jpg,20,10,60,40",
        "File Name;x;y;width;height\r\n.\\cat\\é 1.jpg;20;10;40;30\r\n",
        "image,xmin,ymin,xmax,ymax\né 1,0.1,0.1,0.3,0.4",
    ],
)
def test_boxes_are_read_in_pixels_or_shares(tmp_path, listed, text):
    (tmp_path / "boxes.csv").write_text(text, "utf-8-sig")
    first, *others = read_subjects(tmp_path / "boxes.csv", listed)
    assert first.drawn((200, 100)).getbbox() == (20, 10, 61, 41) and others == [None, None]


def test_a_mask_has_its_photos_name_and_any_size(tmp_path, listed):
    (tmp_path / "masks/dog").mkdir(parents=True)
    Image.fromarray(np.pad(np.ones((2, 2), np.uint8), 4)).save(tmp_path / "masks/dog/2.png")
    *others, last = read_subjects(tmp_path / "masks", listed)
    assert last.drawn((100, 100)).getbbox() == (40, 40, 60, 60) and others == [None, None]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_subjects, "image,left,top,right,bottom\ndog/2.jpg,5,5,5,9", "line 2: .* no area"),
        (read_subjects, "image,left,top\ndog/2.jpg,5,5", "needs the columns"),
        (read_metadata, "image,site\n2.jpg,a", "fits both"),
        (read_metadata, "image,site\n9.jpg,a", "names none of the photos"),
        (read_metadata, "image,site\ndog/2.jpg,a\ndog/2.jpg,b", "listed twice"),
        (read_metadata, "image,label\ndog/2.jpg,dog", "no column besides"),
    ],
)
def test_a_bad_table_is_refused_by_its_cause(tmp_path, listed, read, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "table.csv", listed)


def test_metadata_keeps_its_gaps(tmp_path, listed):
    (tmp_path / "table.csv").write_text("site,image,device\nnorth,dog/2.jpg,\nsouth,cat/2.jpg,X")
    columns = read_metadata(tmp_path / "table.csv", listed)
    assert columns == {"site": [None, "south", "north"], "device": [None, "X", None]}
    (tmp_path / "table.csv").write_text("site,image\nOSLO,dog/2.jpg\nOslo,cat/2.jpg")
    assert read_metadata(tmp_path / "table.csv", listed) == {"site": [None, "Oslo", "Oslo"]}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([], "not a file of decisions"),
        ({"format_version": 9, "decisions": []}, "version"),
        ({"format_version": 1, "decisions": [{"class": "a"}]}, "not a file of decisions"),
        ({"format_version": 2, "decisions": [DECISION | {"masks": {"k": "?"}}]}, "not a file of"),
        ({"format_version": 2, "decisions": [DECISION | {"fair": "yes"}]}, "true or false"),
    ],
)
def test_bad_decisions_are_refused(tmp_path, stored, message):
    (tmp_path / "decisions.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=message):
        read_decisions(tmp_path / "decisions.json")


def test_only_what_has_an_order_is_cut_into_ranges(tmp_path):
    photos = [SimpleNamespace(name=f"{n}.png", path=tmp_path / f"{n}.png") for n in range(1, 25)]
    rows = [f"{n}.png,{n},2024-01-{n:02},{n}/01/2024" for n in range(1, 25)]
    (tmp_path / "table.csv").write_text("\n".join(["image,age,date,day", *rows]))
    columns = read_metadata(tmp_path / "table.csv", photos)
    assert (columns["age"][8], columns["date"][8]) == ("7 to 12", "2024-01-07 to 2024-01-12")
    assert (columns["day"][8], columns["day"][-1]) == ("9/01/2024", None)


def sliced(folder, values):
    photos = [
        SimpleNamespace(name=f"{n}.png", path=folder / f"{n}.png") for n in range(len(values))
    ]
    rows = [f'{n}.png,"{value}"' for n, value in enumerate(values)]
    (folder / "table.csv").write_text("\n".join(["image,dose", *rows]), "utf-8")
    return read_metadata(folder / "table.csv", photos)["dose"]


@pytest.mark.parametrize(
    "written",
    [
        lambda n: f"{n:,.1f}",
        lambda n: f"{n * 1000:,}",
        lambda n: f"{n:,}".replace(",", " "),
        lambda n: f"{n:,}".replace(",", "'"),
        lambda n: f"{n:_.1f}".replace(".", ",").replace("_", "."),
        lambda n: f"{n / 100}".replace(".", ","),
        lambda n: f"{n / 100}%",
    ],
)
def test_numbers_are_ordered_by_size_however_they_are_written(tmp_path, written):
    values = [written(500 + 50 * i) for i in range(24)]
    expected = [f"{values[i // 6 * 6]} to {values[i // 6 * 6 + 5]}" for i in range(24)]
    assert sliced(tmp_path, values) == expected


def test_a_comma_that_may_group_thousands_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'1,000' may be 1000 or 1\.0"):
        sliced(tmp_path, [f"{500 + 50 * i:,}" for i in range(24)])


@pytest.mark.parametrize("written", [str, "2024-01-{:02}".format])
def test_a_word_among_numbers_or_dates_is_a_slice_of_its_own(tmp_path, written):
    found = sliced(tmp_path, ["NA", *(written(n) for n in range(1, 25))])
    assert found[:2] == ["NA", f"{written(1)} to {written(6)}"] and len(set(found)) == 5


@pytest.mark.parametrize(
    ("scale", "message"),
    [(1, None), (4, "lies off"), (1.4, "reach off"), (0.25, "smaller"), (0.6, "smaller")],
)
def test_boxes_of_another_scale_are_refused(scale, message):
    starts = np.random.default_rng(0).integers(0, 130, (40, 2))
    corners = np.hstack([starts, (starts + 110).clip(max=200)]) * scale
    boxes = {f"{n}.png": Boxes([box], False) for n, box in enumerate(corners)}
    checked = pytest.raises(ValueError, match=message) if message else contextlib.nullcontext()
    with checked:
        check_scale(boxes, lambda _: (200, 200), {name: name for name in boxes})


def test_calling_a_subject_fair_does_not_clear_the_tag_that_lies_on_it():
    def case(box):
        region = Region(["photo"], [], {"photo": box_mask(box)})
        finding = Finding(
            "a", "", "pattern", False, 1, None, 1, None, None, None, [], [], [], {}, True
        )
        return Case(0, region, finding)

    subject, tag = case((0.2, 0.2, 0.8, 0.8)), case((0.3, 0.3, 0.5, 0.5))
    for fair, cases, expected in (
        (True, [tag, subject], [None, True]),
        (True, [tag], [None]),
        (False, [tag, subject], [None, False]),
        (False, [tag], [False]),
    ):
        said = UserDecision("a", "", "pattern", {"photo": box_mask((0.25, 0.2, 0.85, 0.8))}, fair)
        decided, _ = with_decisions(cases, [said], None, ["photo"])
        assert [one.finding.fair for one in decided] == expected


@pytest.mark.parametrize(("flipped", "is_suspect"), [(7, True), (1, False)])
def test_calling_an_unproved_finding_unfair_settles_it_if_it_was_waiting(flipped, is_suspect):
    added = Outcome(96, flipped, 0, 0.3, 0.02, [0, 0.15])
    finding = Finding(
        "a", "", "pattern", False, 0, None, 1, None, None, added, [], [], [], {}, False
    )
    masks = {"photo": box_mask((0.2, 0.2, 0.8, 0.8))}
    case, said = (
        Case(0, Region(["photo"], [], masks), finding),
        UserDecision("a", "", "pattern", masks, False),
    )
    ((*_, decided),), _ = with_decisions([case], [said], None, ["photo"])
    assert finding.undecided == decided.suspect == is_suspect and not decided.undecided
