"""Run the notebooks from top to bottom, in this Python, and check that their outputs are fit to publish.

python notebooks/run.py [--save] [NOTEBOOK ...]
"""

import argparse
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent

# Run before the first cell: no download bars, and none of what other libraries log on import.
_QUIET = """
import logging, os, warnings
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_HUB_VERBOSITY"] = "error"
warnings.filterwarnings("ignore", "IProgress not found")
for name in ("torchao", "torch.utils._pytree", "matplotlib.font_manager"):
    logging.getLogger(name).setLevel(logging.ERROR)
"""
_PLACE = re.compile(r"https?://\S+|(?<![\w.<*/])/[\w.-]+/[\w./-]*|\b[A-Z]:\\\S*")
_PICTURE = re.compile(r'"data:image/png;base64,[^"]*"')


def run(path):
    """The notebook with fresh outputs, less finished progress bars and whatever differs between two equal runs."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_QUIET))
    with tempfile.TemporaryDirectory() as scratch:
        options = {"resources": {"metadata": {"path": scratch}}, "extra_arguments": ["--log-level=ERROR"]}
        NotebookClient(notebook, timeout=1800, record_timing=False, coalesce_streams=True, **options).execute()
    del notebook.cells[0]
    notebook.metadata.pop("widgets", None)
    for number, cell in enumerate(_code(notebook), 1):
        cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
        for part in (cell, *cell.outputs):
            if "execution_count" in part:
                part.execution_count = number
    return notebook


def faults(notebook):
    """Cells that have not run, warnings, errors, and words that tell of the machine."""
    host = re.compile(rf"\b{re.escape(socket.gethostname())}\b")
    for number, cell in enumerate(_code(notebook), 1):
        if cell.execution_count != number:
            yield f"cell {number} did not run in its turn"
        for output in cell.outputs:
            if output.output_type == "error" or output.get("name") == "stderr":
                yield f"cell {number} complains: {output.get('text') or output.evalue}"
            texts = [value for kind, value in output.get("data", {}).items() if kind.startswith("text/")]
            text = _PICTURE.sub("", "\n".join([output.get("text", ""), *texts]))
            if found := _PLACE.search(text) or host.search(text):
                yield f"cell {number} shows {found[0]}"


def _code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, metavar="NOTEBOOK", help="default: all of them")
    parser.add_argument("--save", action="store_true", help="store the new outputs in the files")
    args = parser.parse_args()
    paths = args.notebooks or sorted(FOLDER.glob("*.ipynb"))
    if missing := [path for path in paths if not path.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    for path in paths:
        start = time.perf_counter()
        notebook = run(path)
        if found := list(faults(notebook)):
            sys.exit("\n".join(f"{path.name}: {fault}" for fault in found))
        if args.save:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
