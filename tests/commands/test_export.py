"""What is shared is only what is shown."""

import json
import posixpath
import re
import shutil
import zipfile
from html.parser import HTMLParser
from urllib.parse import unquote

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.workdir.paths import told_apart, without_folders
from PIL import Image

from tests import toys
from tests.commands.shell import command
from tests.core import problems


class Links(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found += [value for name, value in attributes if name in ("href", "src")]


def used_by(name, text, files):
    if name.endswith(".js"):
        return re.findall(r'"((?:site|explanations)/[^"]+)"', text)
    links = [link.partition("#")[0] for link in Links(text).found if not link.startswith("data:")]
    used = [posixpath.join(posixpath.dirname(name), unquote(link)) for link in links if link]
    if name == "atlas.html":
        data = json.loads(re.search(r'id="data">(.*?)</script>', text)[1])
        count = -(-len(data["patches"]) // data["perFile"])
        used += [f"{data['folder']}/{number}.js" for number in range(count) if data["folder"]]
        used += [page for page, _ in data["classes"].values() if page]
    return [posixpath.normpath(one) for one in used]


def dead_links(workdir):
    """Each page of a work folder that leads to a missing file, with that file."""
    names = [
        *workdir.glob("*.html"),
        *workdir.glob("[sef]*/**/*.html"),
        *workdir.glob("site/**/*.js"),
    ]
    pages = {path.relative_to(workdir).as_posix(): path.read_text("utf-8") for path in names}
    return [
        (name, used)
        for name, text in pages.items()
        for used in used_by(name, text, pages)
        if "earlier/" not in name and not (workdir / used).is_file()
    ]


def check_export(path, *private):
    """No dead link, no file that no page uses, and none of these texts. Returns the files."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    reached, waiting = {"index.html"}, ["index.html"]
    while waiting:
        if not (name := waiting.pop()).endswith(".jpg"):
            for used in used_by(name, files[name].decode(), files):
                assert used in files, f"{name} leads to {used}"
                waiting += [used] * (used not in reached)
                reached.add(used)
    assert reached == set(files)
    assert all(name.endswith((".html", ".js", ".jpg")) for name in files)
    for name, content in files.items():
        assert not [text for text in private if str(text).encode() in content], name
    return files


def write_everything(run, images):
    coe.write_audit(run.audit(images), run.workdir)
    coe.write_report(run.fit(images, toys.CONCEPTS), run.workdir)
    coe.write_atlas(run.atlas(images), run.workdir)


def test_an_export_holds_the_pages_and_nothing_else(run, photos, tmp_path, encoder):
    torch.save(toys.classifier()[0].state_dict(), tmp_path / "tuned.pt")
    Image.open(photos / "red" / "000.png").save(photos / "red" / "a b.jpg", comment=b"my diary")
    rows = [f"{path},{path.parent.name}" for path in sorted(photos.glob("*/*"))]
    (tmp_path / "all.csv").write_text("\n".join(["path,label", *rows]))
    (tmp_path / "one.csv").write_text("\n".join(["path,label", rows[-1]]))
    run = coe.Run(
        run.workdir,
        "python:tests.toys:classifier",
        checkpoint=tmp_path / "tuned.pt",
        encoder=encoder,
        class_names=toys.CLASSES,
    )
    write_everything(run, tmp_path / "all.csv")
    large = toys.photo(0, 99).resize((900, 900))
    coe.write_explanations([run.explain(large), run.explain(tmp_path / "one.csv")], run.workdir)
    run.repair(channel=0)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("\n".join(f"{name}{i}" for i in range(5)))
    command(f"coe fit --workdir={run.workdir} --concepts={tmp_path}/a.txt,{tmp_path}/b.txt")
    (run.workdir / "site" / "notes.html").write_text("my diary")

    command(f"coe export --workdir={run.workdir} --output={tmp_path}/report.zip")
    files = check_export(tmp_path / "report.zip", tmp_path.parent, "my diary")
    assert {"audit.html", "report.html", "atlas.html", "fits/results.html"} < set(files)
    assert sum(name.startswith("explanations/") for name in files) == 3
    assert b"Checkpoint: tuned.pt" in files["audit.html"] and b"b.txt" in files["fits/results.html"]
    for page in run.workdir.rglob("*.html"):  # so a page may be sent alone, too
        assert str(tmp_path.parent) not in page.read_text("utf-8"), page

    run.fit(None, toys.CONCEPTS[1:])
    current = check_export(coe.export_site(run.workdir, tmp_path / "report.zip"), "Out of date")
    assert {"audit.html", "report.html"} < set(current)
    assert not any(name.startswith("explanations/") for name in current)


def test_withdrawn_photos_leave_the_site(run, tmp_path):
    first = toys.write_photos(tmp_path / "first", start=900)
    write_everything(run, first)
    coe.write_explanations([run.explain(first / "red" / "900.png")], run.workdir)
    earlier = set(run.workdir.glob("site/pictures/*"))
    shutil.rmtree(first)
    write_everything(run, toys.write_photos(tmp_path / "second"))
    pictures = set(run.workdir.glob("site/pictures/*"))
    assert earlier and pictures and not earlier & pictures
    for path in [*run.workdir.glob("*.html"), *run.workdir.glob("site/**/*.*")]:
        assert not re.search(rb"90\d\.png", path.read_bytes()), path
    files = check_export(coe.export_site(run.workdir, tmp_path / "report.zip"), "900.png")
    assert {run.workdir / name for name in files if name.endswith(".jpg")} == pictures


def test_only_an_earlier_export_is_replaced(tmp_path):
    output = tmp_path / "report.zip"
    with pytest.raises(FileNotFoundError, match="no current pages"):
        coe.export_site(tmp_path, output)
    np.savez(tmp_path / "a.npz", **problems.make()._asdict())
    command(f"coe fit --arrays={tmp_path}/a.npz --workdir={tmp_path}")
    for _ in range(2):
        check_export(coe.export_site(tmp_path, output), tmp_path)
    with zipfile.ZipFile(output, "a") as archive:
        archive.writestr("letter.txt", "Dear all")
    for taken in (output, tmp_path / "a.npz"):
        before = taken.read_bytes()
        with pytest.raises(FileExistsError, match=taken.name):
            coe.export_site(tmp_path, taken)
        assert taken.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("/home/me/best, final.pt", "best, final.pt"),
        ("/home/me/photos, /data/probes/", "photos, probes"),
        ("hf:/home/me/siglip", "hf:siglip"),
        ("open_clip:ViT-B-32:C:\\Users\\me\\w.pt", "open_clip:ViT-B-32:w.pt"),
        ("../../me/photos", "photos"),
        ("hf:google/siglip", "hf:google/siglip"),
        ("red/000.png", "red/000.png"),
    ],
)
def test_paths_lose_their_folders(text, short):
    assert without_folders(text) == short


def test_namesakes_keep_enough_to_differ():
    paths = ["/home/me/a/best.pt", "/home/me/b/best.pt", "/home/me/b/best.pt"]
    assert told_apart(paths) == ["a/best.pt", "b/best.pt", "b/best.pt"]
