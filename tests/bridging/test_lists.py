import numpy as np
import pytest
from coe_experiments.inputs import lists
from coe_experiments.inputs.annotations import read_annotations, read_validity
from coe_experiments.inputs.classes import Classes
from coe_experiments.inputs.folders import Photo
from coe_experiments.inputs.labels import PhotoLabel, readings
from coe_experiments.inputs.lists import read_classes, read_concepts
from coe_experiments.inputs.tables import encoding_note


@pytest.fixture
def write(tmp_path):
    def save(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "red, ripe\ncafé\nfur"),
        ("a.txt", "\ufeff red,  ripe \r\n\r\ncafe\u0301\r\nFur\r\nfur\r\n".replace("Fur", "fur")),
        ("a.txt", "My bank\nConcepts\nred, ripe\ncafé\nfur\nFUR\n"),
        ("a.txt", "  1\tred, ripe\n  2\tcafé\n  3\tfur\n"),
        ("a.txt", "red, ripe\r\ncafé\r\nfur".encode("cp1252")),
        ("a.txt", "concept\tnote\r\nred, ripe\ta\r\ncafé\tb\r\nfur\tc\r\n".encode("utf-16")),
        ("a.txt", "## Bank\n```text\n- red, ripe\n- café\n- fur\n```\n"),
        ("a.txt", "1. red, ripe\n2. café\n3. fur\n"),
        ("a.csv", '"red, ripe"\ncafé\nfur\n'),
        ("a.CSV", 'id,concept\n1,"red, ripe"\n,\n2,café\n3,fur\n'),
        ("a.csv", "Bank of 2026;\n;\nid; Concept \n1;red, ripe\n2;café\n3;fur\n"),
        ("a.tsv", "concept\tnote\nred, ripe\tx\ncafé\t\nfur\ty\n"),
        ("a.json", '\ufeff["red, ripe", " café", "", "\\u001b[32mfur\\u0000"]'),
        ("a.json", '{"concepts": [{"name": "red, ripe"}, {"name": "café"}, {"name": "fur"}]}'),
        ("a.json", '{"apple": ["red, ripe", "café"], "cat": ["fur", "café"]}'),
    ],
)
def test_banks_as_people_save_them(write, name, text):
    assert read_concepts(write(name, text)) == ["red, ripe", "café", "fur"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xlsx", b"PK\3\4", "Save it as CSV"),
        ("a.txt", b"\x89PNG\0\0\0", "not text"),
        ("a.csv", "x" * 200_000, "line 1"),
        ("a.txt", "\n \n", "no names"),
        ("a.txt", "x" * 600, "over 500"),
        ("a.csv", "fur,3\ntail,4\n", "line 1 has several columns"),
        ("a.csv", 'concept\n"fur\ntail\n', "quotes"),
        ("a.json", '["fur", 3]', "not a name"),
        ("a.json", '["fur",', "not valid JSON"),
    ],
)
def test_unclear_banks_name_the_cause(write, name, text, message):
    with pytest.raises(ValueError, match=message):
        read_concepts(write(name, text))


def test_bank_limit(monkeypatch):
    monkeypatch.setattr(lists, "MAX_CONCEPTS", 2)
    with pytest.raises(ValueError, match="limit is 2"):
        read_concepts(["a", "b", "c"])


def test_class_lists_keep_order_and_repeats(write):
    assert read_classes(write("a.txt", "b\na\nb\n")) == ["b", "a", "b"]
    assert read_classes(write("a.json", '{"1": "a", "0": "b"}')) == ["b", "a"]
    assert read_classes(write("a.json", '{"a": 1, "b": 0}')) == ["b", "a"]


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("a.txt", ["1 wheel", "2 wheels", "3 wheels", "4 wheels"]),
        ("a.txt", ["0 stars", "1 star", "2 stars"]),
        ("a.csv", ["fur", "wings", "face", "name", "beak", "label"]),
    ],
)
def test_names_that_look_like_numbering_or_headers_stay(write, name, names):
    path = write(name, "\n".join(names))
    assert read_concepts(path) == read_classes(path) == names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "index,class\n2,ant\n0,bee\n1,cat\n"),
        ("a.csv", "Unnamed: 0;label;name\n0;3;ant\n1;1;bee\n2;2;cat\n"),
        ("a.csv", "```csv\nid,class\n2.0,ant\n0.0,bee\n1.0,cat\n```"),
        ("a.csv", "ant,2\nbee,0\ncat,1\n"),
        ("a.txt", "2 ant\n0 bee\n1 cat\n"),
        ("a.txt", "n00000001 bee, Apis\nn00000002 cat\nn00000003 ant, emmet\n"),
        ("a.tsv", "0\tn00000001\tbee\n2\tn00000003\tant\n1\tn00000002\tcat\n"),
        ("a.json", '[{"id":2,"name":"ant"},{"id":0,"name":"bee"},{"id":1,"name":"cat"}]'),
        ("a.json", '{"3": "ant", "1": "bee", "2": "cat"}'),
        (
            "a.json",
            '{"0": ["n00000001", "bee"], "1": ["n00000002", "cat"], "2": ["n00000003", "ant"]}',
        ),
    ],
)
def test_numbered_classes_go_in_their_numbers_order(write, name, text):
    classes = Classes.named(read_classes(write(name, text)))
    assert classes.names == ["bee", "cat", "ant"]
    assert "n0000" not in text or classes.index("n00000002") == 1


def test_utf8_is_never_taken_for_another_encoding(write):
    assert read_classes(write("a.csv", "index,class\n1,暴旷敞彩\n0,café bee\n")) == [
        "café bee",
        "暴旷敞彩",
    ]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", ["kočka", "kůň", "žirafa"]),
        ("cp1252", ["crème brûlée", "pêche", "mûre"]),
        ("cp1251", ["кошка", "собака", "лошадь"]),
        ("cp932", ["猫", "犬", "うさぎ"]),
    ],
)
def test_a_windows_encoding_is_read_and_named(write, encoding, names):
    path = write("a.txt", "\r\n".join(names).encode(encoding))
    assert read_classes(path) == names
    assert encoding[2:] in encoding_note(path)
    assert encoding_note(write("b.txt", "\n".join(names))) is None


def test_a_name_above_what_could_be_a_header_is_kept(write):
    assert read_concepts(write("a.txt", "idea\nconcept\nplan")) == ["idea", "concept", "plan"]
    assert read_concepts(write("a.txt", "my bank\n\nconcept\nplan")) == ["plan"]


def test_class_numbers_with_gaps_are_refused(write):
    with pytest.raises(ValueError, match="gaps or repeats"):
        read_classes(write("a.csv", "id,class\n0,ant\n5,bee\n"))


def test_ids_are_no_concepts_and_separators_are_not_guessed(write):
    table = read_annotations(write("a.csv", "Unnamed: 0,id,image,class_id,fur\n0,7,a.jpg,1,1\n"))
    assert table.concepts == ["fur"]
    with pytest.raises(ValueError, match=r"'1,200' may be 1200 or 1\.2"):
        read_annotations(write("a.csv", 'image,area\na.jpg,"1,200"\nb.jpg,950\n'))
    table = read_annotations(write("a.csv", "image;area\na.jpg;1,250\nb.jpg;0,5\n"))
    assert table.rows["a.jpg"] == [1.25]


def test_matching_classes(caplog):
    classes = Classes([["blue whale", "n02064338"], ["crane"], ["crane"], ["Sooty Albatross"]])
    assert classes.names[1:3] == ["crane (1)", "crane (2)"]
    folders = ["Blue+Whale", "n02064338", "003.Sooty_Albatross", "crane (2)", "misc"]
    (reading,) = readings(classes, [PhotoLabel(name, None) for name in folders])
    assert list(reading.outputs.values()) == [0, 0, 3, 2]
    assert "misc" in caplog.text
    with pytest.raises(ValueError, match="ambiguous"):
        classes.index("crane")
    with pytest.raises(ValueError, match="Did you mean 'blue whale'"):
        classes.index("blue wale")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("v.csv", "class,concept,weight\ncat,fur,0.9\ncat,fin,0.1\nsea_lion,fin,1\ndog,fur,1\n"),
        (
            "v.csv",
            "\ufeffValid concepts\r\n\r\nClass;Concept;Weight\r\nCat;Fur;0,9\r\nsea lion;fin;1\r\n",
        ),
        ("v.csv", "id,class,concept,support\n1,cat,fur,1\n2,cat,fin,0\n3,sea lion,fin,1\n"),
        ("v.csv", "concept,class\nfur,cat\nfur,cat\nfin,sea lion\n"),
        ("v.json", '{"cat": {"fur": 0.9, "fin": 0}, "sea lion": ["fin"]}'),
    ],
)
def test_validity(write, name, text):
    table = read_validity(
        write(name, text), Classes.named(["cat", "sea lion"]), ["fur", "fin"], 0.5
    )
    assert table.valid.tolist() == [[True, False], [False, True]]


def test_validity_names_a_bad_cell(write):
    with pytest.raises(ValueError, match="line 3: 'high'"):
        read_validity(
            write("v.csv", "class,concept,weight\n\ncat,fur,high\n"), Classes([["cat"]]), ["fur"]
        )


def test_the_papers_table_reads_as_published(data, cifar):
    classes = Classes.named(read_classes(data / "banks" / "cifar100.classes.txt"))
    concepts = read_concepts(data / "banks" / "cifar100_conceptnet.txt")
    assert concepts == cifar["concepts"].tolist()
    table = read_validity(data / "banks" / "cifar100_conceptnet.valid.csv", classes, concepts)
    np.testing.assert_array_equal(table.valid, cifar["valid"])
    np.testing.assert_array_equal(table.scored, cifar["scored"])


def test_annotations_by_image_and_by_class(write, tmp_path):
    photos = [Photo(tmp_path / name / "1.jpg", f"{name}/1.jpg", name) for name in ("dog", "cat")]
    by_image = read_annotations(
        write("a.csv", "image,fur,barks\ncat\\1.jpg,1,no\n./dog/1.jpg,1,yes\n")
    )
    by_class = read_annotations(write("b.csv", "class;fur;note;barks\nCat;1;ok;0\nDog;1;;1\n"))
    assert by_image.of(photos).tolist() == by_class.of(photos).tolist() == [[1, 1], [1, 0]]
    with pytest.raises(ValueError, match=r"no row for cow/2\.jpg"):
        by_image.of([Photo(tmp_path / "2.jpg", "cow/2.jpg", "cow")])
