import pytest

from tbrnet import LeakError, Protocol, UserError
from tbrnet.features.dataset.recordings import recordings_of
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.protocol.recording_plan import plan_recordings, study_of


def planned(tmp_path, names, columns="", cells=lambda name: "", more="", provenance=(), **options):
    lines = [
        f"{name},{start},{start + 10},{label}{cells(name)}\n"
        for name in names
        for start, label in zip(range(100, 900, 50), ["walk", "sit"] * 8, strict=True)
    ]
    (tmp_path / "a.csv").write_text(f"video,start,end,label{columns}\n{''.join(lines)}{more}")
    windows = [
        Video(name=f"{n}#0-1000", label=n.split("/")[0], content=n, start=0, end=1000)
        for n in [*names, "todo/x.mp4"]
    ]
    protocol = Protocol(annotations=tmp_path / "a.csv", **options)
    return plan_recordings(
        study_of(recordings_of(windows), protocol, provenance), protocol, provenance
    )


def animals(stretches):
    return {stretch.recording.name[:2] for stretch in stretches}


def test_each_group_is_tested_once_and_never_trained_or_validated_with_it(tmp_path):
    names = [f"m{animal}_day{day}.mp4" for animal in range(4) for day in range(2)]
    splits = planned(tmp_path, names, group_by=r"m\d")
    assert sorted(s.recording.name for split in splits for s in split.test) == names
    for split in splits:
        parts = [animals(part) for part in (split.train, split.val, split.test)]
        assert [len(part) for part in parts] == [2, 1, 1] and len(set().union(*parts)) == 4


def test_one_recording_is_split_in_time_with_a_gap(tmp_path):
    splits = planned(tmp_path, ["a.mp4"])
    assert [(s.start, s.end) for split in splits for s in split.test] == [
        (start, start + 200) for start in range(0, 1000, 200)
    ]
    assert [(s.start, s.end) for s in splits[2].learned] == [(0, 370), (630, 1000)]
    for split in splits:
        for ours, others in ((split.test, split.learned), (split.val, split.train)):
            assert ours and all(
                max(a.start - b.end, b.start - a.end) > 29 for a in ours for b in others
            )


def test_only_the_annotated_stretch_is_used(tmp_path):
    (split,) = planned(tmp_path, ["a.mp4"], more="a.mp4,50,950,annotated\n", final=True)
    assert [(s.start, s.end) for s in split.learned] == [(50, 950)]


def test_a_given_split_may_not_part_a_group(tmp_path):
    with pytest.raises(LeakError, match=r"m1_b\.mp4"):
        planned(
            tmp_path,
            ["m1_a.mp4", "m1_b.mp4", "m2_a.mp4"],
            ",group,split",
            lambda name: f",{name[:2]},{'test' if name == 'm1_b.mp4' else 'train'}",
        )


@pytest.mark.parametrize(
    ("layout", "tested"),
    [("done/{m}_{d}", 1), ("{m}/{d}", 2), ("2026/{m}/{d}", 2), ("{m}/{m}{d}/v", 2)],
)
def test_the_first_folder_that_differs_is_the_group(tmp_path, layout, tested):
    names = [layout.format(m=m, d=d) + ".mp4" for m in ("m1", "m2") for d in ("mon", "tue")]
    splits = planned(tmp_path, names)
    assert [len(split.test) for split in splits] == [tested] * (4 // tested)
    assert all(stretch.seconds == 1000 for split in splits for stretch in split.test)


def test_folders_that_cross_are_a_question(tmp_path):
    names = [f"{day}/{mouse}/v.mp4" for day in ("mon", "tue") for mouse in ("m1", "m2")]
    with pytest.raises(UserError, match="--group-by"):
        planned(tmp_path, names)
    assert len(planned(tmp_path, names, group_by=r"m\d")) == 2


def test_a_learned_group_is_known_by_its_folder_when_it_comes_alone(tmp_path):
    past = TrainingProvenance(source="encoder", train=["group:m1"])
    with pytest.raises(LeakError, match="groups that were used"):
        planned(tmp_path, ["m1/a.mp4", "m1/b.mp4"], provenance=[past])
