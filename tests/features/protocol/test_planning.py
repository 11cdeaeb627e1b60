from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tbrnet import LeakError, Protocol, UserError
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.protocol.planning import Planner
from tbrnet.features.protocol.stretches import cut_key


def make_plan(videos, protocol, provenance=()):
    return Planner(videos, protocol, provenance).plan()


def video(name, **fields):
    return Video(**{"name": name, "label": name.split("/")[0], "content": name} | fields)


def people(count=5):
    return [video(f"{c}/p{p}_{take}.mp4") for c in "ab" for p in range(count) for take in (1, 2)]


def names(plan, part):
    return {plan.videos[index].name for index in part}


BY_PERSON = Protocol(group_by=r"^p\d+")


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)), max_size=40), st.integers(2, 5)
)
def test_no_group_crosses_a_split(extra, folds):
    rows = [(label, group) for label in "abc" for group in range(5)] + extra
    videos = [video(f"{label}/{i}", group=f"g{group}") for i, (label, group) in enumerate(rows)]
    plan = make_plan(videos, Protocol(folds=folds))
    for split in plan.splits:
        parts = [{plan.videos[i].group for i in p} for p in (split.train, split.val, split.test)]
        assert sum(map(len, parts)) == len({v.group for v in videos})
        assert set(plan.labels[split.train]) == {0, 1, 2}
    assert sorted(i for split in plan.splits for i in split.test) == list(range(len(videos)))


def test_each_person_is_left_out_once():
    plan = make_plan(people(), replace(BY_PERSON, folds=5))
    assert [{n[2:4] for n in names(plan, s.test)} for s in plan.splits] == [
        {f"p{p}"} for p in range(5)
    ]


@pytest.mark.parametrize(
    "twins",
    [
        [video("a/v_Run_g01_c01.avi"), video("a/v_Run_g01_c02.mp4")],
        [video("a/My_film_a_f_cm_np1_fr_med_0.avi"), video("a/My_film_a_u_nm_np2_le_goo_11.avi")],
        [video(f"a/v_Run_g01_c0{clip}/rgb") for clip in (1, 2)],
        [video("a/x.mp4", content="same"), video("a/y.mp4", content="same")],
        [video(f"a/x.mp4#{t}-", content="same", start=t) for t in (1, 2)],
        [video("a/ann/1.mp4", subfolder="ann"), video("b/Ann/2.mp4", subfolder="Ann")],
    ],
)
def test_groups_that_need_no_asking(twins):
    plan = make_plan(people() + twins, Protocol())
    assert len({plan.groups[plan.videos.index(twin)] for twin in twins}) == 1
    assert plan.groups.max() == len(people())


def test_hmdb51_sources_that_differ_in_letter_case_are_two():
    pair = [video(f"a/{name}_a_f_cm_np1_fr_med_0.avi") for name in ("how_to", "How_to")]
    assert make_plan(people() + pair, Protocol()).groups.max() == len(people()) + 1


def test_ucf101_lists(tmp_path):
    videos = [video(f"{c}/v_{c}_g0{g}_c01.mp4") for c in ("Run", "HandStand") for g in range(1, 5)]
    lines = [f"{v.name.replace('HandStand/', 'Handstand/')[:-4]}.avi" for v in videos]
    tested = [line for line in lines if "g01" in line]
    (tmp_path / "testlist01.txt").write_bytes(
        "\r\n".join([*tested, "Run/v_Run_g09_c01.avi"]).encode()
    )
    (tmp_path / "trainlist01.txt").write_text(
        "".join(f"{x} 7\r\n" for x in lines if x not in tested)
    )
    plan = make_plan(videos, Protocol(splits=tmp_path))
    assert names(plan, plan.splits[0].test) == {v.name for v in videos if "g01" in v.name}
    assert plan.classes == ["HandStand", "Run"] and plan.data_set == ""
    assert "8 listed videos are here and 1 are not" in plan.notes[0]


def test_hmdb51_tag_0_is_not_training(tmp_path):
    for label in "ab":
        lines = (f"-(x){tag}{take}.avi {tag} \n" for tag in "012" for take in "xy")
        (tmp_path / f"{label}_test_split1.txt").write_text("".join(lines))
    videos = [video(f"{c}/-(x){tag}{take}.avi") for c in "ab" for tag in "012" for take in "xy"]
    plan = make_plan(videos, Protocol(splits=tmp_path))
    (split,) = plan.splits
    assert {name[6] for name in names(plan, [*split.train, *split.val])} == {"1"}
    assert {name[6] for name in names(plan, split.test)} == {"2"}


def given_parts():
    return [replace(v, part="test" if "p0" in v.name else "train") for v in people()]


def test_a_copy_of_a_test_video_is_dropped_from_training():
    plan = make_plan(
        [*given_parts(), video("a/p1_copy", content="a/p0_1.mp4", part="train")], BY_PERSON
    )
    (split,) = plan.splits
    assert split.copies == 1 and "a/p1_copy" not in names(plan, [*split.train, *split.val])


def test_a_given_split_that_cuts_a_group_is_refused():
    with pytest.raises(LeakError, match="trained on too"):
        make_plan([*given_parts(), video("a/p0_3.mp4", part="train")], BY_PERSON)


def test_classes_that_cannot_be_scored():
    with pytest.raises(UserError, match="no training video of 'c'"):
        make_plan([*given_parts(), video("c/x", part="test")], Protocol())
    with pytest.raises(UserError, match="'c' are one group"):
        make_plan([*people(), video("c/p1_1"), video("c/p1_2")], BY_PERSON)
    plan = make_plan([*given_parts(), video("c/x", part="train")], Protocol())
    assert "c/x" in names(plan, plan.splits[0].train)
    assert any("no test video of c" in note for note in plan.notes)


def test_a_failed_video_does_not_move_the_folds():
    videos = people()
    whole = make_plan(videos, BY_PERSON)
    videos[0] = replace(videos[0], status="failed")
    plan = make_plan(videos, BY_PERSON)
    for before, after in zip(whole.splits, plan.splits, strict=True):
        assert names(plan, after.test) == names(whole, before.test) - {videos[0].name}
        assert after.failed == 1


@given(st.integers(0, 10_000))
@example(297)
def test_a_class_of_two_people_can_be_trained_in_every_fold(seed):
    random = np.random.default_rng(seed)
    rows = [(c, p) for p in range(12) for c in "abc" for _ in range(random.integers(2, 8))]
    rows += [(c, p) for c in ("fall", "faint") for p in random.choice(12, 2, replace=False)]
    plan = make_plan(
        [video(f"{c}/{i}", group=f"p{p}") for i, (c, p) in enumerate(rows)], Protocol()
    )
    assert [len(set(plan.labels[split.train])) for split in plan.splits] == [5] * 5


@pytest.mark.parametrize("lone", ["a", "z"])
def test_a_class_of_one_clip_leaves_the_rest_their_validation(lone):
    videos = [video(f"{c}/{i}", group=f"g{i % 3}") for c in "bc" for i in range(9)]
    (split,) = make_plan([*videos, video(f"{lone}/0")], Protocol(final=True)).splits
    assert (len(split.train), len(split.val)) == (13, 6)


@pytest.mark.parametrize("pattern", [r"(\wp\d)_\d", r"^\w+"])
def test_a_grouping_that_groups_nothing_is_refused(pattern):
    videos = [replace(v, name=v.name.replace("/", f"/{v.label}")) for v in people()]
    with pytest.raises(UserError, match=r"groups nothing.*--ungrouped"):
        make_plan(videos, Protocol(group_by=pattern))
    videos = [replace(v, group=v.name) for v in videos]
    with pytest.raises(UserError, match="group column"):
        make_plan(videos, Protocol())
    assert len(make_plan(videos, Protocol(ungrouped=True)).splits) == 5


def test_one_file_in_two_classes_is_left_out_and_named():
    plan = make_plan([*people(), video("b/p9_1", content="a/p0_1.mp4")], BY_PERSON)
    assert len(plan.videos) == len(people()) - 1
    assert "several classes, and is left out: a/p0_1.mp4, b/p9_1" in plan.notes[0]


def cuts(seconds=1, file="long", count=24, **fields):
    return [
        video(
            f"{file}#{t:02}",
            label="abc"[t % 3],
            content=file,
            start=t,
            end=t + seconds,
            **{name: value(t) for name, value in fields.items()},
        )
        for t in range(count)
    ]


def starts(plan, part):
    return sorted(plan.videos[index].start for index in part)


def test_one_recording_is_scored_on_stretches_of_time():
    plan = make_plan(cuts(), Protocol(folds=4))
    assert [starts(plan, s.test) for s in plan.splits] == np.arange(24).reshape(4, 6).tolist()
    assert "separate stretches of time" in plan.notes[0]
    plan = make_plan(cuts(group=lambda t: f"p{t // 8}"), Protocol())
    assert [starts(plan, s.test) for s in plan.splits] == np.arange(24).reshape(3, 8).tolist()


def test_cuts_that_overlap_the_test_stretch_are_not_trained_on():
    plan = make_plan(cuts(seconds=3, count=48), Protocol(folds=4, split=2))
    (split,) = plan.splits
    assert starts(plan, split.test) == list(range(12, 24))
    assert starts(plan, [*split.train, *split.val]) == [*range(10), *range(26, 48)]


def test_a_given_split_of_one_recording_must_be_in_stretches():
    plan = make_plan(cuts(part=lambda t: "test" if t >= 18 else "train"), Protocol())
    assert starts(plan, plan.splits[0].test) == list(range(18, 24))
    with pytest.raises(LeakError, match="strewn"):
        make_plan(cuts(part=lambda t: "train" if t % 4 else "test"), Protocol())


def test_several_recordings_stay_whole_unless_that_is_waived():
    videos = cuts() + [v for v in cuts(file="other") if v.label != "c"]
    with pytest.raises(UserError, match="--ungrouped scores each recording"):
        make_plan(videos, Protocol())
    assert len(make_plan(videos, Protocol(ungrouped=True)).splits) == 5


def test_an_encoder_that_trained_on_a_stretch_is_scored_on_no_part_of_it():
    keys = [cut_key(cut) for cut in cuts()]
    own = TrainingProvenance(source="e", split=1, train=keys[:14], val=keys[14:18], test=keys[18:])
    plan = make_plan(cuts(), Protocol(), [own])
    assert starts(plan, plan.splits[0].test) == list(range(18, 24))
    with pytest.raises(LeakError, match="were used"):
        make_plan(cuts(seconds=0.5), Protocol(folds=2), [own])


def test_a_folder_for_each_clip_is_no_group():
    videos = [replace(v, subfolder=v.name.replace("/", "")) for v in people()]
    assert "No groups are known" in make_plan(videos, Protocol()).notes[-1]


def test_the_encoders_own_split_survives_a_dropped_copy():
    videos = [*people(), video("a/p1_copy", content="a/p0_1.mp4")]
    keys = [[f"file:{v.content}" for v in people() if ("p0" in v.name) == t] for t in (False, True)]
    own = TrainingProvenance(
        source="e",
        split=1,
        train=keys[0],
        test=keys[1],
        unused=["a/p1_copy"],
        group_by=BY_PERSON.group_by,
    )
    plan = make_plan(videos, Protocol(), [own])
    assert names(plan, plan.splits[0].test) == {v.name for v in people() if "p0" in v.name}


def test_mmaction2_lists_give_their_own_labels(tmp_path):
    for part in ("train", "val"):
        (tmp_path / f"{part}.txt").write_text(
            "".join(f"{part}/{i}.mp4 {i % 2}\n" for i in range(4))
        )
    videos = [video(f"{part}/{i}.mp4", label="") for part in ("train", "val") for i in range(4)]
    assert make_plan(videos, Protocol(splits=tmp_path)).classes == ["0", "1"]


def test_shared_group_names_can_be_told_apart():
    past = [TrainingProvenance(source="other", split=1, train=["group:p1", "file:elsewhere"])]
    with pytest.raises(LeakError, match="--group-prefix"):
        make_plan(people(), BY_PERSON, past)
    assert len(make_plan(people(), replace(BY_PERSON, group_prefix="lab"), past).splits) == 5


def test_a_checkpoint_tuned_on_ucf101_cannot_score_it():
    videos = [video(f"{c}/v_{c}_g0{g}_c01.mp4") for c in "ab" for g in range(5)]
    past = [TrainingProvenance(source="hf:x", data_set="UCF101")]
    with pytest.raises(LeakError, match="fine-tuned on UCF101"):
        make_plan(videos, Protocol(), past)
    assert make_plan(people(), Protocol(), past).splits


@pytest.mark.parametrize(("times", "is_seen"), [("000015_000025", True), ("020501_020502", False)])
def test_a_model_of_kinetics_cannot_score_kinetics(times, is_seen):
    videos = [video(f"{'ab'[n % 2]}/{n:011}_{times}.mp4") for n in range(12)]
    past = [TrainingProvenance(source="torchvision:r3d_18", data_set="Kinetics")]
    with pytest.raises(LeakError, match="not fine-tuned on") if is_seen else nullcontext():
        assert len(make_plan(videos, Protocol(), past).splits) == 5
