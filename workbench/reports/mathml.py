"""Formulas as MathML, which a browser typesets with no script."""

from xml.etree import ElementTree

from latex2mathml.converter import convert

#: A log may come from anyone, and LaTeX can ask for links and styles. These are all that we write.
_ELEMENTS = set("math mrow mi mn mo msub msup msubsup mfrac msqrt mspace munder mtext".split())
_ATTRIBUTES = {"stretchy", "fence", "form", "mathvariant", "width"}


def typeset(latex: str) -> str:
    try:
        root = ElementTree.fromstring(convert(latex))
    except Exception:  # The converter has a dozen errors, and no base class for them.
        root = ElementTree.Element("code")
        root.text = latex
        return ElementTree.tostring(root, "unicode")
    for element in root.iter():
        name = element.tag.rpartition("}")[2]
        element.tag = name if name in _ELEMENTS else "mrow"
        element.attrib = {key: x for key, x in element.attrib.items() if key in _ATTRIBUTES}
    return ElementTree.tostring(root, "unicode")
