import re

import click
import pytest
from pyro_vcl_cli.help import SECTIONS
from pyro_vcl_cli.main import main


def options_of(command):
    return [param for param in command.params if isinstance(param, click.Option)]


@pytest.mark.parametrize("name", main.commands)
def test_help_lists_each_flag_once_with_a_sentence(cli, name):
    listed = re.findall(r"^  (--[a-z-]+)", cli(name, "--help").stdout.split("Options:")[1], re.M)
    options = options_of(main.commands[name])
    assert len(listed) == len(options)
    for option in options:
        assert set(option.opts) & set(listed)
        assert re.fullmatch(r"[A-Z]\S*( \S+){3,}\.", option.help), option.name
    assert f"\n  {name} " in cli("--help").stdout


def test_every_name_in_a_section_is_an_option():
    known = {option.name for command in main.commands.values() for option in options_of(command)}
    assert set(" ".join(SECTIONS.values()).split()) <= known
