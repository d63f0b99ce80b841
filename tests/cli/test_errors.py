"""Notices, `--debug`, and what a bug of ours looks like."""

import json
import logging
import sys

import pytest

from mlx_assay.cli import main
from mlx_assay.convert import api
from mlx_assay.log import logger, notice
from tests import tiny


def test_only_debug_shows_a_traceback():
    assert "Traceback" in tiny.run("--debug", "inspect", "./absent").stderr
    assert "Traceback" not in tiny.run("inspect", "./absent").stderr


@pytest.mark.parametrize("flags", [[], ["--debug"]])
def test_a_bug_exits_with_2_and_is_called_one(flags, monkeypatch, capsys):
    def broken(*_):
        raise KeyError("oops")

    monkeypatch.setattr(api, "plan_job", broken)
    monkeypatch.setattr(sys, "argv", ["mlx-assay", *flags, "inspect", "anything", "--json"])
    with pytest.raises(SystemExit, match="2"):
        main()
    printed = capsys.readouterr()
    assert "KeyError" in json.loads(printed.out)["error"]
    assert ("in broken" in printed.err) == bool(flags)


def test_a_program_can_silence_notices(capsys):
    logger.setLevel(logging.WARNING)
    try:
        notice("quiet")
    finally:
        logger.setLevel(logging.INFO)
    notice("loud")
    assert capsys.readouterr().err == "loud\n"


def test_a_notice_holds_no_token_and_no_escape(capsys):
    notice(f"Bearer hf_{'aB3' * 12} in hf_quant_config.json \x1b[2J")
    assert capsys.readouterr().err == "Bearer hf_… in hf_quant_config.json \\x1b[2J\n"
