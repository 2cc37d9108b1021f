"""Reading back what is shown."""

from html.parser import HTMLParser

AWKWARD = "_<b onclick='x'>&amp;</td>$\\oops{$"  # means something to HTML, to MathJax and to matplotlib


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self.text, self._in_cell = {}, [], "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] = dict(attributes)
        self._in_cell = tag in ("td", "th")
        if tag == "tr":
            self.rows.append([])
        elif self._in_cell:
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]
