"""Repeats that nobody has named, and copies that have other bytes."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from synthetic import moving_square, texture, write_video

import tbrnet
from tbrnet import LeakError, Protocol
from tbrnet.extract.video.clip import read_clip
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.labels import can_mirror
from tbrnet.features.protocol.planning import Planner
from tbrnet.features.protocol.repeats import Appearance
from tbrnet.features.protocol.signatures import find_copies
from tbrnet.features.store.spec import Sampling

PEOPLE = ["ann", "bo", "cy", "dee", "eve", "flo", "gus", "hal"]
LINEAR = {"training": tbrnet.DecoderTraining(decoder="linear")}


def takes(form, people=8, each=4, likeness=4.0):
    """Five actions by each person. Return the videos, their people, and a survey of them."""
    random, videos, rows = np.random.default_rng(0), [], {}
    actions, bodies = random.normal(size=(5, 200)), random.normal(size=(people, 200))
    for action, person in np.ndindex(5, people):
        manner = actions[action] + 0.7 * bodies[person] + random.normal(size=200)
        for take in range(each):
            fields = {"a": action, "p": person, "who": PEOPLE[person], "t": take}
            name = f"act{action}/" + form.format(n=random.integers(10**9), **fields)
            videos.append(Video(name=name, label=f"act{action}", content=name))
            rows[name] = person, take, manner + random.normal(size=200) / likeness
    return videos, rows, lambda own: Appearance(np.array([rows[v.name][2] for v in own]))


def people_in(plan, rows, part):
    return {rows[plan.videos[index].name][0] for index in part}


def make_plan(videos, protocol, survey=None):
    planner = Planner(videos, protocol)
    return planner.plan(survey(planner.compared) if survey and planner.compared else None)


@pytest.mark.parametrize(
    "form",
    [
        "a{a}_s{p}_t{t}.mp4",
        "S{t:03}P{p:03}A{a:03}.avi",
        "{who}_act{a}_{t}.mp4",
        "{n} {who}-{t}.mov",
        "act{a}_{who}{t}.mp4",
        "{p}.{t}",
    ],
)
def test_the_person_is_found_in_the_names(form):
    videos, rows, survey = takes(form)
    plan = make_plan(videos, Protocol(), survey=survey)
    for split in plan.splits:
        sides = [people_in(plan, rows, part) for part in (split.train, split.val, split.test)]
        assert sum(map(len, sides)) == 8
    assert "--group-by" in plan.notes[0] and "--ungrouped" in plan.notes[0]
    named = make_plan(videos, Protocol(group_by=plan.grouping.found_by))
    assert (named.groups == plan.groups).all()


def test_two_people_are_two_folds():
    videos, _, survey = takes("s{p}_t{t}", people=2, each=10)
    assert len(make_plan(videos, Protocol(), survey=survey).splits) == 2


def test_twins_that_no_name_groups_stop_the_run():
    videos, _, survey = takes("{n}.mp4")
    with pytest.raises(LeakError, match=r"look-alike.*\n.*--group-by.*--ungrouped"):
        make_plan(videos, Protocol(), survey=survey)
    for protocol in (Protocol(ungrouped=True), Protocol(final=True)):
        assert make_plan(videos, protocol, survey=survey).splits


def test_a_given_split_is_stopped_only_by_twins_across_it():
    videos, rows, survey = takes("s{p}_t{t}")

    def given(is_tested):
        parts = ["test" if is_tested(*rows[v.name][:2]) else "train" for v in videos]
        listed = [replace(v, part=part) for v, part in zip(videos, parts, strict=True)]
        return make_plan(listed, Protocol(), survey=survey)

    plan = given(lambda person, _: person > 5)
    (split,) = plan.splits
    assert people_in(plan, rows, split.train).isdisjoint(people_in(plan, rows, split.val))
    with pytest.raises(LeakError, match="across split 1"):
        given(lambda _, take: take == 0)


@pytest.mark.parametrize("width", [1, 2, 3, 5, 16, 2000])
@pytest.mark.parametrize("kind", ["normal", "lognormal", "poisson"])
def test_noise_and_honest_classes_ask_nothing(width, kind):
    for seed, (count, classes, signal) in enumerate([(20, 2, 0), (120, 2, 0), (90, 6, 3)]):
        random, labels = np.random.default_rng(seed), np.arange(count) % classes
        values = getattr(random, kind)(size=(count, width))
        values = values + signal * random.normal(size=(classes, width))[labels]
        videos = [
            Video(name=f"{y}/s{i % 7}_t{i}", label=str(y), content=str(i))
            for i, y in enumerate(labels)
        ]

        def survey(own, values=values):
            return Appearance(values[[int(video.content) for video in own]])

        assert make_plan(videos, Protocol(), survey=survey).groups.max() == count - 1


def test_clips_with_one_median_frame_ask_for_groups():
    random = np.random.default_rng(0)
    videos = [Video(name=f"{c}/{i}", label=c, content=f"{c}{i}") for c in "ab" for i in range(10)]
    scenes, noise = random.integers(0, 256, (10, 192), np.uint8), random.normal(size=(20, 50))
    with pytest.raises(LeakError, match="a/0 and a/1"):
        make_plan(videos, Protocol(), survey=lambda _: Appearance(noise, scenes.repeat(2, 0)))
    fixed_camera = Appearance(noise, scenes[:1].repeat(20, 0))
    assert (
        "does not cover" in make_plan(videos, Protocol(), survey=lambda _: fixed_camera).notes[-1]
    )


def under_a_fixed_camera(seed, frames=24):
    """One ground and one path for all. Only the walker differs."""
    ground = texture(np.random.default_rng(99), 120, 160)
    walker = texture(np.random.default_rng(seed), 40, 20, 4)
    for step in range(frames):
        frame = ground.copy()
        frame[60:100, 5 * step : 5 * step + 20] = walker
        yield frame


def shrunk(path, frames, size=(96, 96)):
    return write_video(path, (cv2.resize(frame, size) for frame in frames), "libx264", 30)


def signature(path, size):
    sampling = Sampling(segments=1, frames=1, flow=None, size=size)
    return read_clip(Video(name="x", path=str(path)), sampling).signature


def test_a_copy_is_known_by_what_it_shows(tmp_path):
    stills = [[texture(np.random.default_rng(seed), 120, 160)] * 4 for seed in (1, 2, 99)]
    clips = [list(under_a_fixed_camera(seed)) for seed in range(5)] + stills
    originals = [signature(write_video(tmp_path / "a.avi", clip), 112) for clip in clips]
    copies = [signature(shrunk(tmp_path / "b.mp4", clip), 48) for clip in clips]
    # The last still is the fixed camera's empty scene, which any two recordings may show.
    assert sorted(find_copies(originals + copies)) == [(i, 8 + i) for i in range(7)]


@pytest.fixture
def with_copies(tmp_path):
    for number in range(12):
        frames = list(under_a_fixed_camera(number))
        write_video(tmp_path / f"both/{'ab'[number % 2]}/{number}.avi", frames)
        write_video(tmp_path / f"originals/{'ab'[number % 2]}/{number}.avi", frames)
        for top in ("both", "copies"):
            shrunk(tmp_path / f"{top}/{'ab'[number % 2]}/{chr(120 - number)}.mp4", frames)
    return tmp_path


def test_copies_share_a_fold_also_after_export_and_import(with_copies, monkeypatch):
    monkeypatch.chdir(with_copies)
    tbrnet.extract_features("both", "s", encoder="tiny", reading=tbrnet.Reading(segments=1))
    tbrnet.export_features("s", "s.h5")
    tbrnet.import_features("s.h5", "imported")
    for store in ("s", "imported"):
        for split in tbrnet.train_decoder(store, f"{store}-run", **LINEAR).manifest.splits:
            stems = [name[2:-4] for name in split.videos]
            originals = sorted(int(stem) for stem in stems if stem.isdigit())
            assert originals == sorted(120 - ord(stem) for stem in stems if not stem.isdigit())


def test_copies_of_an_encoders_training_videos_are_not_scored(with_copies, monkeypatch):
    monkeypatch.chdir(with_copies)
    settings = {
        "training": tbrnet.EncoderTraining(preset="tiny", epochs=1, draws=1),
        "reading": tbrnet.Reading(segments=1),
    }
    tbrnet.train_encoder("originals", "e", protocol=Protocol(final=True), **settings)
    with pytest.raises(LeakError, match="as copies"):
        tbrnet.run("copies", "out", encoder="e", **LINEAR)
    tbrnet.extract_features("copies", "s", encoder="e")
    with pytest.raises(LeakError, match="as copies"):
        tbrnet.train_decoder("s", "run", **LINEAR)


def test_an_encoder_and_its_decoder_keep_to_the_recordings_that_are_found(tmp_path):
    for number in range(12):
        frames = list(moving_square("bounce", number, 48, 60, 80))
        for part in range(4):
            name = f"v/{'ab'[number % 2]}/rec{number}_part{part}.mp4"
            write_video(tmp_path / name, frames[12 * part : 12 * part + 12])
    training = tbrnet.EncoderTraining(preset="tiny", epochs=1, draws=1)
    summary = tbrnet.run(
        tmp_path / "v",
        tmp_path / "out",
        reading=tbrnet.Reading(segments=1),
        protocol=Protocol(folds=3, split=2),
        train_encoder=training,
        **LINEAR,
    )
    assert summary.lines[0].top1 is not None
    (ours,), (theirs,) = (
        tbrnet.Run(tmp_path / "out" / name).manifest.splits for name in ("run", "split-2/encoder")
    )
    assert ours.videos == theirs.videos and len(ours.videos) == 16
    assert len({name.split("_")[0] for name in ours.videos}) == 4


def test_names_that_are_directions():
    directions = ["left", "swipe_right", "TurnLeft", "circleCW", "draw ccw", "Clockwise 2"]
    assert not any(map(can_mirror, directions))
    assert all(map(can_mirror, ["upright", "fright", "walk", "Leftovers", "feast"]))
