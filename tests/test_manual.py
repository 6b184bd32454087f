"""The manual says nothing that the product lacks: its links, commands, flags and names exist, and its examples run."""

import os
import re
import shlex
import warnings
from pathlib import Path

import pytest
import typer

import oddfleet
from oddfleet.cli import build_app
from oddfleet.config.settings import parse_layout, parse_sync
from tests.ranks import on_ranks

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text() for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
COMMANDS = typer.main.get_command(build_app()).commands
FLAGS = {
    name: {"--help", "--debug", *(flag for option in command.params for flag in [*option.opts, *option.secondary_opts])}
    for name, command in COMMANDS.items()
}
OF_OTHER_PROGRAMS = {
    *("--nnodes", "--node-rank", "--nproc-per-node", "--master-addr", "--master-port", "--rdzv-endpoint"),  # torchrun
    *("--rdzv-backend", "--head", "--address", "--generate", "--node-ip-address", "--logdir"),  # Ray, TensorBoard
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(text):
    titles = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def sources(*folders):
    return "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))


@each_page
def test_its_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(PAGES[page])):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.read_text()), link


def test_the_index_lists_every_page():
    index = PAGES[ROOT / "docs/README.md"]
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index + "(README.md)"]


@each_page
def test_each_command_takes_the_flags_that_it_is_shown_with(page):
    lines = "\n".join(blocks(PAGES[page], "sh")).replace("\\\n", " ").splitlines()
    for part in (part for line in lines for part in line.split(" -- ")):
        if found := re.match(r"(?:sudo \S*/)?oddfleet (.*)", part.strip()):
            name, *words = shlex.split(found[1], comments=True)
            if name in ("run", "verify"):  # What follows the script is the script's.
                words = words[: next(place for place, word in enumerate(words) if word.endswith(".py"))]
            assert {word for word in words if word.startswith("--")} <= FLAGS[name], part


def test_every_flag_and_name_exists():
    scripts = sources("benchmarks", "examples", "tests/launch", "tests/hostcuda")
    flags = set().union(*FLAGS.values(), OF_OTHER_PROGRAMS)
    flags |= {prefix + name for name in re.findall(r'"--([\w-]+)"', scripts) for prefix in ("--", "--no-")}
    variables = set(re.findall(r"(?:ODDFLEET|HOSTCUDA)_[A-Z_]+", sources("src") + scripts + sources("tests/hostcuda")))
    variables |= set(re.findall(r"HOSTCUDA_[A-Z_]+", (ROOT / "tests/hostcuda/device.cpp").read_text()))
    names = {*oddfleet.__all__, "__all__", "hf", "nn"}
    members = {*dir(oddfleet.Trainer), "fleet", "model", "save_model", "train"}  # The last are transformers'.
    for page, text in PAGES.items():
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*\w(?![\w-])", text)) <= flags, page
        assert set(re.findall(r"(?:ODDFLEET|HOSTCUDA)_[A-Z_]+", text)) <= variables, page
        assert set(re.findall(r"(?<![\w/~.])oddfleet\.(\w+)", text)) <= names, page
        assert set(re.findall(r"(?<![\w/(])trainer\.(?!md)(\w+)", text)) <= members, page
        for layout in re.findall(r'layout="([^".]+)"', text):
            parse_layout(layout)
        for sync in re.findall(r'sync="([^".]+)"', text) + re.findall(r"--sync ([a-z][\w:=,]*)", text):
            parse_sync(sync)


SETUP = """
import torch
import oddfleet
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
dataset = torch.randn(64, 4)
batch, batches = dataset[:8], dataset.split(16)
def loss(model, batch):
    return model(batch).square().mean()
"""
EXAMPLES = ["two-gpus.md", "slow-links.md", "syncs.md", "pipeline.md", "sharded.md", "spmd.md"]


def run_examples(folder):
    """Returns how many have run."""
    os.chdir(folder)
    warnings.filterwarnings("error", category=UserWarning)
    examples = [code for name in EXAMPLES for code in blocks(PAGES[ROOT / "docs" / name], "python")]
    for code in examples:
        for example in code.splitlines() if code.count("Trainer(") > 1 else [code]:  # Alternatives, one a line.
            names = {}
            exec(SETUP + example, names)
            if "trainer" in names:
                names["trainer"].close()
    return len(examples)


def test_its_short_examples_run_on_two_ranks(tmp_path):
    assert min(on_ranks(2, run_examples, tmp_path)) >= len(EXAMPLES)
