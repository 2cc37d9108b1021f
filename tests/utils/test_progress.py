import nbformat
from nbclient import NotebookClient

from tests.utils.pages import AWKWARD, Page

CELL = f"""
import time
from aoquant.utils import progress
with progress.progress("quick", 1) as bar:
    bar.update()
progress._DELAY_SECONDS = 0.01
for _ in progress.progress({AWKWARD!r}, 2, items=range(2)):
    time.sleep(0.3)
"""


def test_in_a_real_kernel_a_bar_is_html_and_leaves_nothing_behind():
    messages = []

    class Listener(NotebookClient):
        def process_message(self, message, *rest):
            messages.append(message)
            return super().process_message(message, *rest)

    notebook = Listener(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)]), timeout=60).execute()
    shown = [message["content"]["data"] for message in messages if "display_data" in message["msg_type"]]
    pages = [Page(data["text/html"]) for data in shown if data]
    assert [page.tags for page in pages] == [{"progress": {"value": value, "max": "2"}} for value in "12"]
    assert AWKWARD in pages[0].text and "1/2 [" in pages[0].text
    assert [output.get("data") for output in notebook.cells[0].outputs] == [{}]
