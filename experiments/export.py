"""Packs a work folder's pages and their pictures, and nothing else, into a zip file to send.

coe export --workdir=run/ --output=report.zip
"""

from .launching.app import launch
from .options import shared, values
from .reports.export import export_site

shared.takes(shared.OUTPUT)


def main() -> None:
    """Writes the zip file that --output names."""
    if not shared.OUTPUT.value:
        raise ValueError("Give the file to write: --output=report.zip")
    path = export_site(values.workdir(), shared.OUTPUT.value)
    print(f"Wrote {path}. Unpack it, and open index.html.")


if __name__ == "__main__":
    launch(main)
