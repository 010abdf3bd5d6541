"""Shows results in a notebook, as tables or as pages."""

import functools
import html
from typing import Any

_ROWS_SHOWN = 30


class Table(list[dict[str, Any]]):
    """A list of rows as dictionaries, which `pandas.DataFrame` and `csv.DictWriter` accept."""

    def to_pandas(self) -> Any:
        """Converts the rows to a DataFrame. Only this method needs pandas."""
        import pandas

        return pandas.DataFrame(self)

    def _repr_html_(self) -> str:
        """Renders the first rows as an HTML table, followed by the number of rows."""

        def cells(tag: str, values: Any) -> str:
            """Renders one row's values as HTML cells, with floats to three digits."""
            texts = (f"{v:.3g}" if isinstance(v, float) else "" if v is None else v for v in values)
            return "".join(f"<{tag}>{html.escape(str(text))}</{tag}>" for text in texts)

        rows = [cells("th", self[0] if self else ())]
        rows += [cells("td", row.values()) for row in self[:_ROWS_SHOWN]]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{body}</table><p>Rows: {len(self)}</p>"


@functools.singledispatch
def page_of(result: Any) -> str | None:
    """Returns a result's HTML page with its pictures embedded, or `None` if it has no page.

    `reports` registers an implementation for each kind of result that has one.
    """
    return None


class Displayed:
    """A result whose notebook view is its page, or else its table."""

    def table(self) -> Table:
        """Returns the result's main contents as rows."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        """Renders the result's page in a frame, or else its table."""
        page = page_of(self)
        if page is None:
            return f"<p>{html.escape(repr(self))}</p>{self.table()._repr_html_()}"
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe srcdoc="{html.escape(page)}" style="{style}"></iframe>'
