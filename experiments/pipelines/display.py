"""How results show themselves in a notebook."""

import functools
import html
from typing import Any

_ROWS_SHOWN = 30


class Table(list[dict[str, Any]]):
    """Rows as dictionaries, which `pandas.DataFrame` and `csv.DictWriter` take as they are."""

    def to_pandas(self) -> Any:
        """As a DataFrame. Only this needs pandas."""
        import pandas

        return pandas.DataFrame(self)

    def _repr_html_(self) -> str:
        def cells(tag: str, values: Any) -> str:
            texts = (f"{v:.3g}" if isinstance(v, float) else "" if v is None else v for v in values)
            return "".join(f"<{tag}>{html.escape(str(text))}</{tag}>" for text in texts)

        rows = [cells("th", self[0] if self else ())]
        rows += [cells("td", row.values()) for row in self[:_ROWS_SHOWN]]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{body}</table><p>Rows: {len(self)}</p>"


@functools.singledispatch
def page_of(result: Any) -> str | None:
    """A page that holds its pictures. `reports` registers one for each result that has it."""
    return None


class Displayed:
    """A result whose notebook view is its page, or else its table."""

    def table(self) -> Table:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        page = page_of(self)
        if page is None:
            return f"<p>{html.escape(repr(self))}</p>{self.table()._repr_html_()}"
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe srcdoc="{html.escape(page)}" style="{style}"></iframe>'
