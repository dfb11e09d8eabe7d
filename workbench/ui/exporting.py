"""A filter for JupyterLab's sanitised export to HTML, which would show paragraphs as raw tags."""

from bs4 import BeautifulSoup
from nbconvert.filters.strings import clean_html as strictly

#: nbconvert escapes these, though they only give text its structure.
_HARMLESS = "p h1 h2 h3 h4 h5 h6 details summary".split()
_MARK = "was-"


def clean_html(text: str | bytes) -> str:
    """nbconvert's own filter still sees all of it. The harmless tags pass through that as `div`."""
    page = BeautifulSoup(text, "html.parser")
    for tag in page.find_all(_HARMLESS):
        tag["class"], tag.name = _MARK + tag.name, "div"
    for tag in page.find_all("th"):
        tag.name = "td"
    for tag in page.find_all(["thead", "tbody"]):
        tag.unwrap()
    for tag in page.find_all("style"):
        tag.decompose()
    page = BeautifulSoup(strictly(str(page)), "html.parser")
    for name in _HARMLESS:
        for tag in page.find_all("div", class_=_MARK + name):
            tag.name = name
    return str(page)
