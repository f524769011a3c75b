"""A table that reads well in a terminal and in Jupyter."""

import html
from collections.abc import Collection, Sequence


class Table(str):
    """Aligned text, which a notebook renders as HTML."""

    _html: str

    @classmethod
    def of(
        cls,
        title: str,
        rows: Sequence[Sequence[str]],
        *,
        text: Collection[int],
        notes: Sequence[str] = (),
    ) -> "Table":
        """The first row is the header. Columns in `text` are set left, and the others right."""
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

        def line(row: Sequence[str]) -> str:
            cells = (f"{c:{'<' if j in text else '>'}{widths[j]}}" for j, c in enumerate(row))
            return "  ".join(cells).rstrip()

        def html_row(row: Sequence[str], tag: str) -> str:
            cells = (
                f'<{tag} style="text-align:{"left" if j in text else "right"}">{_escape(c)}</{tag}>'
                for j, c in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        table = cls("\n".join([title, *map(line, rows), *notes]))
        table._html = (
            f"<table><caption>{_escape(title)}</caption><thead>{html_row(rows[0], 'th')}</thead>"
            f"<tbody>{''.join(html_row(row, 'td') for row in rows[1:])}</tbody></table>"
        ) + "".join(f"<p>{_escape(note)}</p>" for note in notes)
        return table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _escape(text: str) -> str:
    return html.escape(text).replace("$", "<span>$</span>")  # or Jupyter would typeset it
