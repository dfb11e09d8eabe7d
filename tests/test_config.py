import pickle

import numpy as np
import pytest
from support import FIXTURES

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
def test_reads_what_editors_save(encoding, tmp_path):
    (path := tmp_path / "tuned.json").write_bytes(VERSION_1.replace("\n", "\r\n").encode(encoding))
    assert wb.Config.load(path) == wb.Config.from_json(VERSION_1)


def test_is_saved_and_loaded_with_what_it_is_for(tmp_path):
    config = wb.Config.load(FIXTURES / "2" / "config.json")
    assert (config.family, config.choice("tile", "axis-1a2b3c4d-0")) == ("gradient-0a1b2c3d", 64)
    config.save(path := tmp_path / "tuned.json")
    assert path.read_text() == (FIXTURES / "2" / "config.json").read_text()
    path.write_text("{")
    with pytest.raises(ValueError, match=r"tuned\.json: the config is not valid JSON"):
        wb.Config.load(path)


def test_whole_numbers_may_be_written_as_pandas_writes_them():
    config = wb.Config(segment_limit=200, decisions={"tile": 64, "close": False})
    text = '{"version": 1.0, "segment_limit": 200.0, "decisions": {"tile": 64.0, "close": false}}'
    assert wb.Config.from_json(text).to_json() == config.to_json()
    given = {"tile": np.float64(64), "close": np.False_}
    assert wb.Config(segment_limit=np.float32(200), decisions=given).to_json() == config.to_json()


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
        ('{"version": 4}', "format version 4"),
        ('{"segment_limit": 200.5}', "whole number"),
        ('{"segment_limit": NaN}', "whole number"),
        ('{"decisions": {"close": 1.0}}', "takes one of True, False"),
        ("[]", "JSON object"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_input_is_named(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Config.from_json(text)
