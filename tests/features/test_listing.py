import pytest

from tbrnet import UserError
from tbrnet.features.dataset.listing import list_videos


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_odd_names_are_kept_and_clutter_is_not(tmp_path):
    kept = ["a/-x [1] (é).MP4", "a/same.avi", "b/same.avi"]
    tree(tmp_path, *kept, "a/.DS_Store", "a/._same.avi", "b/Thumbs.db", "__MACOSX/a/same.avi")
    (tmp_path / "b/link.avi").symlink_to(tmp_path / "a/same.avi")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [video.name for video in list_videos(tmp_path)] == sorted([*kept, "b/link.avi"])


def test_folders_give_split_class_and_subject(tmp_path):
    tree(tmp_path, "Train/run/ann/1.mp4", "test/run/2.mp4", "validation/walk/3.mp4")
    found = [(v.part, v.label, v.subfolder) for v in list_videos(tmp_path)]
    assert found == [("train", "run", "ann"), ("test", "run", ""), ("val", "walk", "")]


def test_a_class_may_be_named_train(tmp_path):
    tree(tmp_path, "train/1.mp4", "bus/2.mp4")
    assert [(v.part, v.label) for v in list_videos(tmp_path)] == [("", "bus"), ("", "train")]


def test_splits_beside_classes_are_ambiguous(tmp_path):
    with pytest.raises(UserError, match="splits or classes"):
        list_videos(tree(tmp_path, "train/a/1.mp4", "test/a/2.mp4", "bus/3.mp4"))


def test_our_own_folders_are_no_classes(tmp_path):
    tree(tmp_path, "a/clip/img_1.jpg", "a/clip/img_2.jpg", "out/run.json", "out/take1.png")
    assert [video.name for video in list_videos(tmp_path)] == ["a/clip"]
