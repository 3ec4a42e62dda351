"""A folder of rank files, in which ranks 0 and 1 wait for rank 2."""

import shutil
from pathlib import Path

import pytest

import ddpkit
from tests import samples

SAMPLE = samples.FOLDER / "recording-format-1"


def finding_in(folder):
    return ddpkit.explain(folder).findings[0]


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "job"))


def test_format_1_still_opens(sample):
    assert (finding_in(sample).kind, finding_in(sample).culprits) == ("absent-rank", [2])


@pytest.mark.parametrize("content", [None, b"", b'{"format": 1, "rank": 3}', b"\xff", b"[]"])
def test_a_rank_without_a_readable_record_is_not_blamed(sample, content):
    path = sample / "ddpkit-rank-2.json"
    path.unlink() if content is None else path.write_bytes(content)
    report = ddpkit.explain(sample)
    assert [(f.certainty, f.culprits) for f in report.findings] == [("unknown", [])]
    assert "There is no record of rank 2." in report.notes


def test_of_a_large_job_only_the_last_finished_calls_are_read(sample, monkeypatch):
    whole = ddpkit.explain(sample)
    monkeypatch.setattr("ddpkit.readers.recordings._FINISHED_CALLS", 15)
    assert [len(rank.collectives) for rank in ddpkit.load(sample).snapshot().ranks] == [6, 6, 5]
    assert ddpkit.explain(sample).to_dict()["findings"] == whole.to_dict()["findings"]
    assert "Read only the last 5 finished collectives of each rank." in ddpkit.explain(sample).notes


def test_a_record_left_by_an_earlier_run_is_left_out(sample):
    path = sample / "ddpkit-rank-2.json"
    path.write_text(path.read_text().replace('"job": "', '"job": "older '))
    assert finding_in(sample).culprits == []


def test_a_folder_without_records_says_so(tmp_path):
    with pytest.raises(ddpkit.ReadError, match="wrote nothing here"):
        ddpkit.load(tmp_path)


def test_the_views_claim_nothing_of_a_rank_without_a_record(sample):
    (sample / "ddpkit-rank-2.json").unlink()
    job = ddpkit.load(sample)
    [row] = [line for line in repr(job.snapshot()).splitlines() if line.startswith("rank 2  ")]
    assert "no record" in row
    assert "not issued" not in row
    assert "for rank 2" not in repr(job.snapshot())
    assert "rank 2 kept" not in repr(job.timeline())


def test_the_timeline_shows_the_wait(sample):
    assert "rank 2 kept ranks 0,1 waiting" in repr(ddpkit.load(sample).timeline())


def test_saved_as_a_trace_it_is_still_a_recording(sample, tmp_path):
    (sample / "ddpkit-rank-1.json").unlink()
    job = ddpkit.load(sample)
    job.save(tmp_path / "job.json")
    again = ddpkit.load(tmp_path / "job.json").snapshot()
    assert (again.origin, again.recorded) == ("recording", True)
    assert again == job.snapshot()
