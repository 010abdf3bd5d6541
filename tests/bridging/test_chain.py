import json
import operator
import shutil

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments import write_atlas, write_explanations
from coe_experiments.inputs.folders import list_photos
from coe_experiments.language.atoms import ChannelDescription
from coe_experiments.language.entailment import ENTAILMENT_MODEL, SHORTLIST_MODEL, Entailment
from coe_experiments.language.local import describer, pixels
from coe_experiments.language.local.captioner import CaptionModel
from coe_experiments.language.text_models import EntailmentModel, SentenceEncoder
from coe_experiments.pipelines.chain.clustering import summarize
from coe_experiments.workdir.cache import Cache
from PIL import Image

from bridge.photos.decoding import open_photo
from tests import toys


@torch.no_grad()
def last_layer(paths):
    net, preprocess = toys.classifier()
    batch = torch.stack([preprocess(open_photo(path)) for path in paths])
    return net, net.layer2(net.layer1(net.stem(batch).relu())).mean(dim=(2, 3))


@pytest.mark.parametrize("ranking", ["relevance", "activation"])
def test_patches_come_by_rank_not_in_directory_order(run, photos, ranking):
    listed = list_photos(photos)
    net, scores = last_layer([photo.path for photo in listed])
    if ranking == "relevance":  # conditioned on the label, as a share of the image's total
        scores = scores * net.fc.weight[[toys.CLASSES.index(p.folder) for p in listed]].detach()
        scores = scores / scores.abs().sum(1, keepdim=True)
    atlas = run.atlas(photos, ranking=ranking)
    for channel, column in enumerate(scores.T):
        expected = [listed[i].name for i in column.argsort(descending=True)[:15] if column[i] > 0]
        assert [patch.name for patch in atlas.patches("layer2", channel)] == expected


def test_mutual_information_keeps_to_one_concept(run, photos, tmp_path):
    (tmp_path / "a.csv").write_text("class,r,g,b\nred,1,0,0\ngreen,0,1,0\nblue,0,0,1\n")
    atlas = run.atlas(photos, ranking="mutual_information", annotations=tmp_path / "a.csv")
    folders = [{p.name.split("/")[0] for p in atlas.patches("layer2", c)} for c in range(8)]
    activations = last_layer([photo.path for photo in list_photos(photos)])[1]
    # A channel whose top photos are one of each colour goes with none, and keeps them all.
    for found, column in zip(folders, activations.T, strict=True):
        leaders = {list_photos(photos)[i].folder for i in column.argsort()[-3:]}
        assert found <= leaders and (len(found) == 1 or len(leaders) == 3)
    with pytest.raises(ValueError, match="needs annotations"):
        run.atlas(photos, ranking="activation", annotations=tmp_path / "a.csv")


@pytest.mark.parametrize("masks", ["layer", "heatmap"])
def test_masks_cover_what_excites_the_channel(tmp_path, encoder, masks):
    net = toys.Net().eval()
    for parameter in net.parameters():
        parameter.data.fill_(0.1)
    picture = Image.new("RGB", (64, 64), (40, 40, 40))
    picture.paste("white", (40, 4, 60, 24))
    picture.save(tmp_path / "spot.png")
    net.layer1.norm.bias.data.zero_()
    net.layer2.norm.bias.data.zero_()
    run = coe.Run(tmp_path / "run", net, preprocess=toys.preprocess, encoder=encoder)
    (patch,) = run.atlas(tmp_path / "spot.png", masks=masks).patches("layer1", 0)
    masked = np.asarray(patch.masked())
    assert masked[7, 25].min() > 200 and not masked[24:, :8].any()


def test_channels_are_described_on_demand_and_once(run, photos, monkeypatch):
    described, original = [], describer.LocalDescriber._describe
    monkeypatch.setattr(
        describer.LocalDescriber, "_describe", lambda *a: described.append(1) or original(*a)
    )
    atlas = run.atlas(photos)
    assert not described
    chain = run.explain(photos / "red" / "000.png").chain
    assert len(described) == len(chain.nodes)
    channels = atlas.describe()
    run.atlas(photos).describe()
    assert len(channels) == 14 and len(described) == sum(bool(c.patch_atoms) for c in channels)
    stored = json.loads((run.workdir / "atlas.json").read_text())["summary"]["layers"][1]
    assert stored["cpe"] == pytest.approx(np.mean([c.cpe for c in channels[6:] if c.patch_atoms]))


def test_an_atlas_after_removing_photos_is_that_of_a_fresh_folder(run, photos, tmp_path, encoder):
    toys.write_photos(photos, count=14)
    run.atlas(photos).describe()
    shutil.rmtree(photos / "blue")
    fresh = coe.Run(tmp_path / "fresh", toys.classifier, encoder=encoder, class_names=toys.CLASSES)
    for one, other in zip(
        *(r.atlas(photos).patches("layer1", 2) for r in (run, fresh)), strict=True
    ):
        assert one.name == other.name
        np.testing.assert_allclose(one.map, other.map, atol=1)


def test_right_wrong_and_unlabelled(run, photos, tmp_path):
    run.fit(photos, toys.CONCEPTS)
    path = shutil.copy(photos / "blue" / "002.png", tmp_path / "loose.png")
    right, wrong, unlabelled = (run.explain(path, label=label) for label in ("blue", "red", None))
    assert [e.correct for e in (right, wrong, unlabelled)] == [True, False, None]
    assert 'rightly said "blue"' in right.text and '"blue", not "red"' in wrong.text
    assert unlabelled.text.startswith('It said "blue"') and ', not "' not in unlabelled.text
    for explanation in (right, wrong, unlabelled):
        assert not explanation.chain.objections
        assert explanation.text == explanation.chain.narrative and explanation.conclusion


def test_prediction_and_ablation_use_the_normalised_image(run, photos):
    run.atlas(photos, layers=["layer2"])
    explanation = run.explain(photos / "green" / "003.png", circuit="paper")
    net, features = last_layer([photos / "green" / "003.png"])
    assert explanation.logit == pytest.approx(net.fc(features).max().item(), abs=1e-3)
    parts = (features[0] * net.fc.weight[1]).detach()
    channels = [node.channel for node in explanation.chain.nodes]
    assert set(channels) == set(torch.where(parts >= 0.7 * parts.max())[0].tolist())
    ablation = explanation.chain.ablation
    assert ablation.drop == pytest.approx(parts[channels].sum().item(), abs=1e-3)
    assert ablation.drop > ablation.largest_random_drop >= ablation.random_drop


def test_a_channel_that_always_leads_is_unspecific(run, photos, encoder):
    net, preprocess = toys.classifier()
    net.layer2.norm.bias.data[0] = 1e3
    net.fc.weight.data[:, 0] = 1
    run = coe.Run(
        run.workdir, net, preprocess=preprocess, encoder=encoder, class_names=toys.CLASSES
    )
    atlas = run.atlas(photos, layers=["layer2"])
    assert [atlas.unspecific("layer2", channel) for channel in range(8)] == [True] + [False] * 7
    explanation = run.explain(photos / "red" / "000.png", circuit="paper")
    assert [node.unspecific for node in explanation.chain.nodes] == [True]
    assert "leads for most photos" in coe.write_explanations([explanation], run.workdir).read_text()


def test_file_names_stay_text_in_pages(run, photos):
    name = '<img src=x onerror="alert(1)"> <\\script>#?.png'
    (photos / "red" / "000.png").rename(photos / "red" / name)
    atlas = run.atlas(photos)
    index = write_explanations(run.explain_all(photos / "red"), run.workdir)
    pages = [write_atlas(atlas, run.workdir), *index.parent.glob("*.html")]
    assert len(pages) == 10 and len(list(index.parent.glob("*.json"))) == 8
    assert not any("<img src=x" in page.read_text() for page in pages)
    assert "&lt;img src=x" in index.read_text()


def test_clusters_are_case_folded_and_named_by_their_commonest():
    atoms = [["Fence", "barrier", "sky"], ["fence ", "FENCE.", "dog"], ["fence", "animal", "dog"]]
    entailment = toys.entailment_of([("fence", "barrier"), ("barrier", "fence"), ("dog", "animal")])
    (channel,) = summarize([("layer", 0)], [ChannelDescription(atoms)], entailment)
    assert channel.meanings[0] == ("fence", 5, pytest.approx(5 / 20), ["barrier"], [0, 1, 2], 1)
    assert [m.atom for m in channel.meanings] == ["fence", "dog", "sky", "animal"]
    assert channel.clustered_cpe < channel.naive_cpe


@pytest.mark.pretrained
def test_real_entailment_merges_synonyms_only(tmp_path):
    cache = Cache(tmp_path)
    models = Entailment(
        SentenceEncoder(cache, SHORTLIST_MODEL), EntailmentModel(cache, ENTAILMENT_MODEL)
    )
    found = models.synonyms(
        [["sofa", "couch", "dog", "puppy", "vertical edges", "horizontal edges"]]
    )
    assert found == {("sofa", "couch"), ("couch", "sofa")}


def measured(picture):
    return dict(zip(pixels.MEASURED, pixels.measure(picture).mean(axis=(1, 2)), strict=True))


@pytest.mark.parametrize(
    ("colour", "word"),
    [
        ("crimson", "red"),
        ("saddlebrown", "brown"),
        ("skyblue", "blue"),
        ("gold", "yellow"),
        ("gray", "grey"),
    ],
)
def test_measured_colours(colour, word):
    assert measured(Image.new("RGB", (50, 50), colour))[word] == 1


def test_a_range_of_colours_holds_each_of_its_members():
    picture = Image.new("RGB", (224, 224), "crimson")
    picture.paste("gold", (0, 0, 56, 224))
    picture.paste("skyblue", (112, 0, 224, 224))
    found = measured(picture)
    assert (found["red to yellow"], found["blue to turquoise"]) == (0.5, 0.5)
    assert (found["yellow to green"], found["pink to purple"]) == (0.25, 0)


def test_lines_and_spots_are_told_from_each_other_and_from_edges():
    boxes = {"thin {} lines": (110, 0, 113, 224), "{} spots": (106, 106, 116, 116)}
    found = {}
    for word, box in [*boxes.items(), ("edge", (112, 0, 224, 224))]:
        for tone, colour in (("dark", "black"), ("bright", "white")):
            picture = Image.new("RGB", (224, 224), "grey")
            picture.paste(colour, box)
            found[word.format(tone)] = measured(picture)
    for word in found.keys() - {"edge"}:
        others = [values[word] for shown, values in found.items() if shown != word]
        assert found[word][word] > 2 * max(others), word


def stripes(down, across, width):
    rows, columns = np.mgrid[:224, :224]
    grey = np.uint8((down * rows + across * columns) // width % 2 * 255)
    return measured(Image.fromarray(grey).convert("RGB"))


@pytest.mark.parametrize(
    ("down", "across", "word"), [(1, 0, "horizontal"), (0, 1, "vertical"), (1, 1, "diagonal")]
)
def test_measured_edges(down, across, word):
    scores = stripes(down, across, width=14)
    kinds = ("horizontal", "vertical", "diagonal", "curved")
    assert max(kinds, key=lambda kind: scores[f"{kind} edges"]) == word


@pytest.mark.parametrize(
    ("down", "across", "word", "opposite"),
    [
        (1, 1, "rising diagonals", "falling diagonals"),  # from lower left to upper right
        (1, -1, "falling diagonals", "rising diagonals"),
        (1, 0, "fine horizontal lines", "fine vertical lines"),
        (0, 1, "fine vertical lines", "fine horizontal lines"),
    ],
)
def test_lines_are_named_for_the_way_they_run(down, across, word, opposite):
    scores = stripes(down, across, width=4)
    assert scores[word] > 100 * scores[opposite]


def test_orange_is_warm_and_blue_is_cool_and_neither_is_colourless():
    orange, blue, grey = (measured(Image.new("RGB", (8, 8), c)) for c in ("orange", "blue", "grey"))
    words = ("warm colours", "cool colours", "colourless")
    found = [[colour[word] for word in words] for colour in (orange, blue, grey)]
    assert found == np.eye(3).tolist()


@pytest.mark.pretrained
def test_the_default_captioner_says_what_the_photo_shows(tmp_path):
    from skimage.data import chelsea

    captioner = CaptionModel(Cache(tmp_path), coe.LocalBackend().captioner)
    caption = captioner.caption(Image.fromarray(chelsea()))
    assert "cat" in caption.lower() and caption.endswith(".") and len(caption.split()) <= 40


class Brightness:
    name = key = "brightness"

    def describe(self, channels):
        for channel in channels:
            lit = [np.mean(patch.masked()) > 255 for patch in channel.patches]
            yield [["lit" if is_lit else "dim", "square", "blurry"] for is_lit in lit]


def test_a_users_own_steps_take_the_place_of_ours(run, photos):
    class Rest:
        name = "terse"

        def caption(self, picture):
            return f"{picture.width} pixels wide."

        def choose(self, caption, nodes):
            return [node.atoms[-1] for node in nodes]

        def narrate(self, facts, objections):
            node = facts.nodes[0]
            return f'It sees "{node.atom}".'

        def judge(self, photo, label, prediction, text):
            return coe.Verdict(2, 1, int(label == prediction), {"accuracy": photo.name})

    run.atlas(photos)
    photo = photos / "red" / "000.png"
    chain = run.explain(photo, backend=coe.CustomBackend(describer=Brightness())).chain
    assert [meaning.atom for meaning in chain.nodes[0].entry.meanings] == [
        "dim",
        "square",
        "blurry",
    ]
    assert (chain.caption, chain.narrator) == (None, "template")  # nothing would read one
    own = dict.fromkeys(["captioner", "filter", "narrator", "judge"], Rest())
    backend = coe.CustomBackend(describer=Brightness(), **own)
    chain = run.explain(photo, backend=backend, judge=True).chain
    assert (chain.caption, chain.narrator, chain.objections) == ("32 pixels wide.", "terse", [])
    assert chain.narrative.endswith('sees "blurry".') and chain.verdict.total == 4


def test_a_faulty_step_is_named(run, photos):
    with pytest.raises(ValueError, match="narrator needs `narrate`; Brightness has none"):
        coe.CustomBackend(narrator=Brightness())
    terse = Brightness()
    terse.describe = lambda channels: [["dim"] * len(c.patches) for c in channels]
    with pytest.raises(coe.ItemError, match="3 texts for each"):
        run.atlas(photos, backend=coe.CustomBackend(describer=terse)).channel("layer1", 2)


def test_the_papers_preset_is_remembered_until_another_is_named(run, photos):
    photo = photos / "red" / "000.png"
    run.atlas(photos, layers=["layer2"])
    by_rule = run.explain(photo, circuit="paper").chain
    for chain in (run.explain(photo, preset="paper").chain, run.explain(photo).chain):
        weighted = operator.attrgetter("layer", "channel", "weight")
        assert [*map(weighted, chain.nodes)] == [*map(weighted, by_rule.nodes)]
        assert f"channel {chain.nodes[0].channel} (" in chain.narrative and not chain.objections
        assert "relevance 1.00" in chain.narrative
    assert run.load_atlas().summary()["masks"] == "heatmap"
    assert run.atlas(preset="default").summary()["masks"] == "layer"
    assert "relevance" not in run.explain(photo).text
