"""The examples in README.md and docs/, read from the pages themselves.

A page's Python examples run in order and share their names. They may take those of `given` for granted, and `model` is
a fresh float one in each until an example assigns it. By default, tiny models lie in folders with the real ones' names.
"""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import aoquant
from aoquant import cli
from tests.parallel.world import LOOPBACK
from tests.pretrained import embedding_model, language_model

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [f"Note {number}: air scatters blue light more than red, so the sky is blue." for number in range(8)]
RANKS = "parallel.md"  # its examples are for torchrun
# These are only parsed: they download a data set or a large model, or talk to a server that is not the test's own.
ELSEWHERE = re.compile(r"^(import|from) (diffusers|lm_eval|openai|requests|httpx|urllib|vllm)\b", re.MULTILINE)
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def examples(page, *languages):
    """Each one, after as many blank lines as give a traceback the page's own line numbers."""
    text = PAGES[page].read_text(encoding="utf-8")
    found = [match for match in _FENCE.finditer(text) if match[2] in languages]
    return ["\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3]) for match in found]


def commands(example):
    """The arguments of each `aoquant` command in a shell example."""
    for line in example.replace("\\\n", " ").splitlines():
        if re.search(r"\baoquant ", line):
            words = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=True)
            words.whitespace_split = True
            parts = [[]]
            for word in words:
                parts.append([]) if set(word) <= set("&|;<>") else parts[-1].append(word)
            yield from (part[1:] for part in parts if part[:1] == ["aoquant"])


def given():
    return {"aoquant": aoquant, "apply_quant": aoquant.apply_quant, "json": json, "Path": Path, "name": NAME}


def run(page, sources):
    names, assigned = given() | {"texts": TEXTS}, False
    for source in sources:
        tree = ast.parse(source, PAGES[page])
        if ELSEWHERE.search(source):
            continue
        uses = {type(node.ctx) for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "model"}
        if uses and not assigned:
            names["model"] = aoquant.load(NAME)
        assigned = assigned or ast.Store in uses
        exec(compile(tree, PAGES[page], "exec"), names)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    # Wide enough that the rows which a kernel adds, more with AVX-512, leave room for a budget of 4.5 bits.
    language_model(folder / NAME, num_hidden_layers=1, intermediate_size=768)
    language_model(folder / "ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe", num_hidden_layers=1)
    embedding_model(folder / "sentence-transformers/all-MiniLM-L6-v2")
    return folder


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """An empty working folder, but for the text files that examples read."""
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    for name in ("texts.txt", "wiki.txt"):
        (tmp_path / name).write_text("\n".join(TEXTS))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def tiny_models(desk, stand_ins):
    for owner in stand_ins.iterdir():
        (desk / owner.name).symlink_to(owner)


WITH_PYTHON = [page for page in PAGES if page != RANKS and examples(page, "python")]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", WITH_PYTHON)
def test_python_examples_run_on_tiny_models(page, tiny_models):
    run(page, examples(page, "python"))


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.parametrize("page", WITH_PYTHON)
def test_python_examples_run_on_the_real_models(page, desk):
    run(page, examples(page, "python"))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(examples(RANKS, "python"))))
def test_examples_for_ranks_run_under_torchrun(number, tiny_models):
    script = f"from tests.test_docs import *; run(RANKS, [examples(RANKS, 'python')[{number}]])"
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *launch, "--no-python", sys.executable, "-c", script], env=environment, check=True)


def test_commands_parse(desk, capsys):
    found = [(page, each) for page in PAGES for text in examples(page, "sh", "console") for each in commands(text)]
    assert {arguments[0] for _, arguments in found} >= {"generate", "embed", "quantize", "bench", "eval", "serve"}
    for page, arguments in found:
        try:
            cli._parse(arguments)
        except SystemExit as stop:
            assert not stop.code, f"{page}: aoquant {shlex.join(arguments)}\n{capsys.readouterr().err}"


def test_no_example_escapes_under_another_name_for_its_language():
    languages = {match[2] for path in PAGES.values() for match in _FENCE.finditer(path.read_text(encoding="utf-8"))}
    assert languages <= {"python", "sh", "console", "text", "json", ""}


def test_links_lead_to_files_and_headings_that_exist():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", _FENCE.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*PAGES.values(), *ROOT.glob("notebooks/*.ipynb")):
        for file, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
    assert all(
        f"](docs/{name})" in PAGES["README.md"].read_text(encoding="utf-8") for name in PAGES if name != "README.md"
    )


def test_the_tables_of_speed_are_those_of_the_results():
    from benchmarks import figures, model_tables, speculation

    pages = "".join(PAGES[name].read_text("utf-8") for name in ("README.md", "performance.md"))
    tables = *model_tables.tables(), *figures.tables(model_tables.stored("kernels"))
    tables += tuple(speculation.tables(model_tables.stored("speculation")))
    assert [table in pages for table in tables] == [True] * 11
