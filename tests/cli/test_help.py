"""What the help of every command has, and in which order."""

import inspect
import re
import shlex

import pytest
import typer

import lorafold
from lorafold.cli import app, compat

COMMANDS = [name for name in lorafold.__all__ if name.islower()]
SCRIPTS = [f"compat {script}" for script in compat.SCRIPTS]
PAGES = ["", *COMMANDS, "compat", *SCRIPTS]


@pytest.fixture
def page(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def help_of(command):
        done = cli(*command.split(), "--help")
        assert (done.status, done.err) == (0, "")
        return done.out

    return help_of


def examples_in(text):
    """Returns the lines below "Examples:", with those that a backslash continues joined."""
    title, *lines = text.split("\n\n")[1].replace("\\\n", "").splitlines()
    assert title == "Examples:"
    return [line.strip() for line in lines]


def options_of(command):
    entries = typer.main.get_command(app).commands[command].params
    return [entry for entry in entries if entry.param_type_name == "option"]


@pytest.mark.parametrize("command", PAGES)
def test_it_begins_with_one_sentence_and_then_explained_examples(command, page):
    text = page(command)
    assert re.match(r"[A-Z].*\.\n\n", text)
    lines = examples_in(text)
    assert lines and len(lines) % 2 == 0
    assert all(line.startswith("# ") for line in lines[::2])
    assert all(line.startswith(f"lorafold {command}") for line in lines[1::2])


@pytest.mark.parametrize("command", PAGES)
def test_it_fits_80_columns_and_has_no_private_words(command, page):
    text = page(command)
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"dialect|recipe|carried|placement|side file|[{}]", text)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_option_is_listed_once_and_the_common_ones_come_first(command, page):
    text = page(command)
    assert re.findall(r"^(\S.*):$", text, re.MULTILINE)[:3] == [
        "Examples",
        "Arguments",
        "Common options",
    ]
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    assert sorted(listed) == sorted(["--help", *(entry.opts[0] for entry in options_of(command))])


@pytest.mark.parametrize("command", COMMANDS)
def test_an_option_is_explained_in_sentences_with_the_default_of_its_function(command):
    arguments = inspect.signature(getattr(lorafold, command)).parameters
    for entry in options_of(command):
        assert re.fullmatch(r"[A-Z].*\.", entry.help), entry.name
        default = arguments[entry.name].default if entry.name in arguments else None
        if type(default) in (str, int, float):
            stated = re.search(r"Default: (\w+)[.,]", entry.help)
            assert stated and type(default)(stated[1]) == default, entry.name


@pytest.mark.parametrize("command", COMMANDS)
def test_it_names_only_options_that_the_command_has(command, page):
    flags = {flag for e in options_of(command) for flag in (*e.opts, *e.secondary_opts)}
    assert set(re.findall(r"--[\w-]+", page(command))) <= {*flags, "--help"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_example_of_a_script_has_flags_that_it_takes(script, page, cli, monkeypatch):
    _, line = examples_in(page(script))
    parse = compat.Parser.parse

    def only_parse(parser, arguments):
        parse(parser, arguments)
        raise typer.Exit(7)

    monkeypatch.setattr(compat.Parser, "parse", only_parse)
    assert cli(*shlex.split(line)[1:]).status == 7
