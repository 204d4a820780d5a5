"""Every page's links lead somewhere, its commands parse, and its snippets have a test."""

import argparse
import importlib
import re
import shlex
import subprocess
import sys
import tomllib
from unittest import mock

import pytest

from benchmarks.tables import select
from tests.pages import FENCE, PATHS, ROOT, blocks, prose, snippets, text

every_page = pytest.mark.parametrize("page", PATHS)


@every_page
def test_python_snippets_have_a_test(page):
    assert {language for language, _ in FENCE.findall(text(page))} <= {"python", "sh", "text", ""}
    call = f'snippets("{page}")'
    tested = any(call in path.read_text(encoding="utf-8") for path in ROOT.glob("tests/test_*.py"))
    assert tested or not snippets(page), f"unpack {call} and run each, as test_docs.py does"


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose(page)))


@every_page
def test_links_and_named_files_exist(page):
    for name, anchor in links(page):
        target = PATHS[page].parent / name if name else PATHS[page]
        assert target.exists()
        assert not anchor or anchor in anchors(target.stem), f"{name}#{anchor}"
    for name in re.findall(r"`((?:examples|benchmarks|tests|jax_cutlass)/[\w/.]*)", prose(page)):
        assert (ROOT / name).exists()


def test_the_readme_links_to_every_page():
    pages = {f"docs/{page}.md" for page in PATHS.keys() - {"README"}}
    assert pages <= {name for name, _ in links("README")}


class Parsed(Exception):
    """Stops a program that has read its arguments."""


def parse(module, arguments):
    """The parser of a program's `main`, and what it makes of the arguments."""
    real = argparse.ArgumentParser.parse_args

    def stop(parser, *_):
        parser.allow_abbrev = False
        raise Parsed(parser, None if arguments is None else real(parser, arguments))

    with (
        mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]),
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        pytest.raises(Parsed) as stopped,
    ):
        importlib.import_module(module).main()
    return stopped.value.args


def check_install(requirement, *settings):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.fullmatch(r"\.(?:\[(.*)\])?", requirement)[1] or ""
    assert set(re.findall(r"\w+", extras)) <= project["optional-dependencies"].keys()
    for setting in settings:
        name, architectures = re.fullmatch(r"-Ccmake\.define\.(\w+)=(.*)", setting).groups()
        assert f"set({name} " in (ROOT / "CMakeLists.txt").read_text()
        assert set(re.findall("[^;]+", architectures)) <= set(re.findall(r"sm_\w+", text("gpus")))


def check(words):
    """As far as can be without a GPU or an installation. CI runs the README's test command."""
    match [words[0].removeprefix(".venv/bin/"), *words[1:]]:
        case [setting, *command] if "=" in setting:
            check(command)
        case ["compute-sanitizer" | "ncu", *rest]:
            check(rest[rest.index("python") :])
        case ["python3", "-m", "venv", ".venv"]:
            pass
        case ["pip", "install", *arguments]:
            check_install(*arguments)
        case ["pip", "uninstall", package]:
            assert f'"{package}==' in (ROOT / "pyproject.toml").read_text()
        case ["python", "-m", "pytest", *arguments]:
            patterns = " ".join(word for word in arguments if word.startswith("tests/"))
            subprocess.run(["bash", "-c", f"ls {patterns}"], cwd=ROOT, check=True)
        case ["python", "-m", "benchmarks", *arguments]:
            select(parse("benchmarks.__main__", arguments)[1].names)
        case ["python", "-m", "jax_cutlass", *arguments]:
            parse("jax_cutlass.__main__", arguments)
        case ["python", "-m", module, *arguments]:
            parse(module, arguments)
        case ["python", script, *arguments]:
            parse(re.fullmatch(r"examples/(\w+)\.py", script)[1], arguments)
        case _:
            pytest.fail(f"teach this test the command {shlex.join(words)}")


@every_page
def test_commands_parse(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("&&", "\n").splitlines()
    lines += re.findall(r"`((?:python -m|pip install \.)[^`]*)`", prose(page))
    lines += [f"python {line}" for line in re.findall(r"`(examples/\S+\.py -[^`]*)`", prose(page))]
    for words in filter(None, (shlex.split(line, comments=True) for line in lines)):
        check(words)


@pytest.mark.parametrize(
    "command",
    [
        "python -m benchmarks smit",
        "python -m benchmarks.sweep --seeds 7",
        "python examples/generate.py --codes int3",
        "pip install .[cuda11]",
        "pip uninstall nvidia-nvrtc",
        "python -m pytest tests/test_{docs,nothing}.py",
        "make",
    ],
)
def test_a_wrong_command_is_noticed(command):
    failures = (AssertionError, ValueError, subprocess.CalledProcessError, pytest.fail.Exception)
    with pytest.raises((SystemExit, *failures)):
        check(command.split())


def test_options_in_the_text_exist():
    programs = ["train_transformer", "generate", "benchmarks.sweep", "benchmarks.chart"]
    helps = " ".join(parse(program, None)[0].format_help() for program in programs)
    for page in PATHS:
        for options in re.findall(r"`(--[a-z][^`_]*)`", prose(page)):
            for word in options.split():
                if word.startswith("--"):
                    assert re.search(rf"{word}\b", helps), f"{page}: {options}"
