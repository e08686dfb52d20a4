"""This section shows a comparison of the page's runs, with the tables that the command `compare` prints."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from jaxrl_offline.comparison.results import Comparison
from jaxrl_offline.report.comparison.text import INTERVALS_NOTE, iqms_by_title, titled_tables
from jaxrl_offline.report.page.charts import Point, intervals
from jaxrl_offline.report.page.elements import element, notes, table


def comparison_section(result: Comparison) -> Iterator[Element]:
    """Yield the charts of interquartile means, the tables and the notes."""
    for title, iqms in iqms_by_title(result).items():
        if points := [(name, Point.of(iqm.value, iqm)) for name, iqm in iqms.items() if iqm.value is not None]:
            yield intervals(title, points)
    for title, (header, rows) in titled_tables(result):
        yield element("h3", title)
        yield table(header, rows)
    yield from notes(*result.notes, INTERVALS_NOTE)
