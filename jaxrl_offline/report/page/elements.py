"""The page is built as a tree, whose serialiser escapes every string, so users' text can never become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from jaxrl_offline.report.tables import cell


def element(tag: str, *children: Element | str, **attributes: object) -> Element:
    """Return an element. Attributes such as `class_` and `text_anchor` stand for `class` and `text-anchor`."""
    node = Element(tag, {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + child
        else:
            node.text = (node.text or "") + child
    return node


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Element:
    """Return a table that scrolls sideways if it is too wide."""
    body = (element("tr", *(element("td", cell(value)) for value in row)) for row in rows)
    head = element("tr", *(element("th", title) for title in header))
    return element("div", element("table", element("thead", head), element("tbody", *body)), class_="scrolls")


def notes(*lines: str) -> list[Element]:
    """Return each line as a paragraph in small print."""
    return [element("p", line, class_="note") for line in lines]


def folded(title: str, *content: Element) -> Element:
    """Return content that stays hidden until its title is clicked."""
    return element("details", element("summary", title), *content)
