import shutil
from pathlib import Path

import pytest
from PIL import Image

from tbrnet import UserError
from tbrnet.extract.training.data import cache_folder
from tbrnet.features.dataset.listing import list_videos, names_several
from tbrnet.features.dataset.matching import apply_splits

FORMAT_1 = Path(__file__).parents[2] / "formats/1"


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


@pytest.mark.parametrize(
    "parts",
    [
        {"train": "train", "eval": "test"},
        {"train": "train", "dev": "val", "eval": "test"},
        {"train": "train", "eval": "val", "test": "test"},
        {"train_set": "train", "Hold-out": "test"},
        {"Training data": "train", "Validation data": "val", "TestSet": "test"},
        {"1_train": "train", "2_test": "test"},
        {"videos_train": "train", "videos_val": "val"},
        {"ucf101_train": "train", "ucf101_test": "test"},
    ],
)
def test_splits_as_people_name_them(tmp_path, parts):
    tree(tmp_path, *(f"{top}/run/1.mp4" for top in parts))
    found = {v.name.split("/")[0]: (v.part, v.label) for v in list_videos(tmp_path)}
    assert found == {top: (part, "run") for top, part in parts.items()}


@pytest.mark.parametrize(
    "folders",
    [
        ("bus", "train"),
        ("bus/ann", "car/ann", "train/ann"),
        ("circuit training/ann", "weight training/ann"),
        ("bus", "test drive", "train"),
    ],
)
def test_a_class_may_be_named_like_a_split(tmp_path, folders):
    tree(tmp_path, *(f"{folder}/1.mp4" for folder in folders))
    found = [(v.part, v.label) for v in list_videos(tmp_path)]
    assert found == [("", folder.split("/")[0]) for folder in folders]


@pytest.mark.parametrize(
    "folders",
    [
        ("train/a", "test/a", "bus"),
        ("train/a", "later/a"),
        ("train", "unseen"),
        ("train_2020/a", "test_2021/a"),
        ("train/a", "test_b/a", "extra/a"),
    ],
)
def test_folders_that_may_be_splits_or_classes_are_a_question(tmp_path, folders):
    with pytest.raises(UserError, match="splits or classes"):
        list_videos(tree(tmp_path, *(f"{folder}/1.mp4" for folder in folders)))


def test_mmaction2s_layout(tmp_path):
    clips = {"train": "Run/a", "val": "Walk/b"}
    for label, (part, clip) in enumerate(clips.items()):
        tree(tmp_path, f"videos/{clip}.avi", f"rawframes/{clip}/img_1.jpg", "annotations/x")
        (tmp_path / f"ucf101_{part}_split_2_videos.txt").write_text(f"{clip}.avi {label}\n")
        (tmp_path / f"ucf101_{part}_split_2_rawframes.txt").write_text(f"{clip} 1 {label}\n")
    (tmp_path / "annotations/trainlist02.txt").write_text("Run/a.avi 1\n")

    for table, path in {
        "ucf101_val_split_2_videos.txt": "videos/Walk/b.avi",
        "ucf101_val_split_2_rawframes.txt": "rawframes/Walk/b",
        "annotations/trainlist02.txt": "videos/Run/a.avi",
    }.items():
        assert [Path(video.path) for video in list_videos(tmp_path / table)] == [tmp_path / path]
    for source in (tmp_path, tmp_path / "videos", tmp_path / "rawframes"):
        videos, parts = apply_splits(list_videos(source), tmp_path, [])
        assert [(v.label, v.subfolder) for v in videos] == [("Run", ""), ("Walk", "")]
        assert parts == {2: ["train", "val"]}


def test_a_list_finds_the_folder_of_its_part(tmp_path):
    tree(tmp_path, "videos_train/1.mp4", "videos_val/1.mp4")
    (table := tmp_path / "kinetics400_val_list_videos.txt").write_text("1.mp4 0\n")
    assert list_videos(table)[0].path == str(tmp_path / "videos_val/1.mp4")


def test_split_lists_as_people_name_them(tmp_path):
    videos = list_videos(tree(tmp_path, "a/1.mp4", "a/2.mp4", "a/3.mp4"))
    for number, name in enumerate(["training.txt", "dev.tsv", "eval.csv"], start=1):
        (tmp_path / name).write_text(f"a/{number}.mp4\n")
    assert apply_splits(videos, tmp_path, [])[1] == {1: ["train", "val", "test"]}


def test_an_empty_split_list_is_named(tmp_path):
    videos = list_videos(tree(tmp_path, "a/1.mp4", "a_test_split1.txt"))
    with pytest.raises(UserError, match="empty"):
        apply_splits(videos, tmp_path, [])


def test_an_image_of_many_pages_is_a_clip(tmp_path):
    page, other = Image.new("L", (16, 16)), Image.new("L", (16, 16), 9)
    tree(tmp_path, "a/ann/notes.txt", "b/frames/notes.txt")
    for name in ("a/ann/trial1.tif", "a/ann/trial2.tif", "a/walk.webp", "b/run.png"):
        page.save(tmp_path / name, save_all=True, append_images=[other])
    for name in ("b/frames/1.tif", "b/frames/2.tif"):  # single pictures, each with a preview
        page.save(tmp_path / name, save_all=True, append_images=[page.resize((4, 4))])
    names = ["a/ann/trial1.tif", "a/ann/trial2.tif", "a/walk.webp", "b/frames", "b/run.png"]
    assert [video.name for video in list_videos(tmp_path)] == names
    assert names_several(tmp_path / "a/ann") and names_several(tmp_path / "a/ann/notes.txt")
    assert not any(names_several(tmp_path / name) for name in names)


def test_our_own_folders_are_no_classes(tmp_path):
    tree(tmp_path, "a/clip/img_1.jpg", "a/clip/img_2.jpg")
    for kind in ("run", "encoder", "store"):
        tree(shutil.copytree(FORMAT_1 / kind, tmp_path / kind), "take1.png")
    tree(cache_folder(tmp_path), "take1.png")
    assert [video.name for video in list_videos(tmp_path)] == ["a/clip"]


@pytest.mark.parametrize("name", ["run.json", "encoder.json", "zarr.json", "CACHEDIR.TAG"])
@pytest.mark.parametrize("content", [b'{"fps": 25}', b'{"kind": "run"}', b"[1]", b"", b"\xff{"])
def test_a_sidecar_named_like_a_manifest_hides_nothing(tmp_path, name, content):
    tree(tmp_path, "run/run.mp4", "walk/1.mp4")
    for folder in (tmp_path, tmp_path / "run"):
        (folder / name).write_bytes(content)
    assert [video.name for video in list_videos(tmp_path)] == ["run/run.mp4", "walk/1.mp4"]
