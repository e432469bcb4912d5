"""`python -m bench.draw` redraws every table and chart."""

from . import charts, pages

for page, text in pages.redrawn().items():
    page.write_text(text, encoding="utf-8")
charts.draw(pages.DOCS / "images")
