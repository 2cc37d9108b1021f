import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from notebooks.run import FOLDER, faults


def test_the_stored_notebooks_have_run_and_are_clean():
    notebooks = {path.stem: nbformat.read(path, as_version=4) for path in FOLDER.glob("*.ipynb")}
    assert "first_steps" in notebooks
    for name, notebook in notebooks.items():
        assert not list(faults(notebook)), name


@pytest.mark.parametrize(
    ("count", "stream", "text", "fault"),
    [
        (None, "stdout", "org/model, 3 token/s", "did not run"),
        (1, "stderr", "a warning", "complains: a warning"),
        (1, "stdout", "saved in '/home/ann/model'", "shows /home/ann/model"),
        (1, "stdout", "from https://example.org/a", "shows https://example.org/a"),
    ],
)
def test_what_is_not_fit_to_publish_is_found(count, stream, text, fault):
    cell = new_code_cell(execution_count=count, outputs=[new_output("stream", name=stream, text=text)])
    [found] = faults(new_notebook(cells=[cell]))
    assert fault in found
