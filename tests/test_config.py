import pickle

import pytest

import workbench as wb

VERSION_1 = """{"version": 1, "phi_calculus": false, "segment_limit": 50, "memory_limit": 4096,
    "symbolic_budget": 7, "strict": true,
    "decisions": {"close": false, "mode@loop-1a2b3c": "tape"}}"""


def test_goes_to_and_from_json():
    config = wb.Config(False, 50, 4096, 7, True, {"close": False}).with_decision(
        "mode", "tape", "loop-1a2b3c"
    )
    assert wb.Config.from_json(VERSION_1) == wb.Config.from_json(config.to_json()) == config
    assert len({config, pickle.loads(pickle.dumps(config))}) == 1
    assert eval(repr(config), {"Config": wb.Config}) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_what_editors_save(encoding):
    saved = VERSION_1.replace("\n", "\r\n").encode(encoding)
    assert wb.Config.from_json(saved) == wb.Config.from_json(VERSION_1)


def test_a_site_overrules_the_general_choice():
    config = wb.Config(decisions={"close": False, "close@here": True})
    assert [config.choice("close", site) for site in ("here", "there")] == [True, False]
    assert config.choice("mode", "here") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"segment_limt": 3}', "did you mean 'segment_limit'"),
        ('{"decisions": {"vectorize": true}}', "did you mean 'vectorise'"),
        ('{"decisions": {"mode": "fast"}}', "takes one of 'tape', 'tangents', 'checkpoints'"),
        ('{"decisions": {"close": 1}}', "takes one of True, False"),
        ('{"decisions": []}', "must map names to choices"),
        ('{"segment_limit": 0}', "at least 1"),
        ('{"memory_limit": "1 GB"}', "whole number"),
        ('{"strict": "no"}', "True or False"),
        ('{"version": 2}', "format version 2"),
        ("[]", "JSON object"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_input_is_named(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Config.from_json(text)
