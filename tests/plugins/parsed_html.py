"""An HTML parser for assertions on a page's structure and visible text."""

from html.parser import HTMLParser


class ParsedHtml(HTMLParser):
    """``tags`` lists the start tags. ``text`` is the text outside ``<style>`` and ``<script>``."""

    def __init__(self, source):
        super().__init__()
        self.tags, self._text_nodes = [], []
        self.feed(source)
        self.text = " ".join("".join(self._text_nodes).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.cdata_elem not in ("style", "script"):
            self._text_nodes.append(data)
