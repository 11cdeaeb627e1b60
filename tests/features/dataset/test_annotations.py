import math
import subprocess
import sys

import pytest
from openpyxl import Workbook

from tbrnet.features.dataset.annotations import Annotated, Bout, read_annotations
from tbrnet.features.runtime.errors import UserError

SPANS = {"day1/a.mp4": (0.0, 100.0), "day2/burrow.mp4": (0.0, 60.0)}
HEADER = "video,start,end,label\n"
WALK = {"day1/a.mp4": Annotated([Bout(1.5, 75, "walk")], [(0, 100)])}


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def read(text, spans=SPANS, name="table.csv", **options):
        (tmp_path / name).write_text(text)
        return read_annotations(tmp_path / name, spans, notes, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "day1/a.mp4,1.5,75,walk",
        HEADER + "C:\\Lab\\Videos\\A.MP4,1.5,75,walk",
        HEADER + "file:///Users/me/my%20lab/day1/%61.avi,1.5,75,walk",
        HEADER + "a,0:01.5,0:01:15, walk\u00a0\n,,,\nTotal,,73.5,",
        "Scores of May\n\nFile name;Behaviour;Onset;Offset\na.mp4;walk;1,5;75",
        "video\tstart_ms\tend_ms\tevent\na\t1500\t75000\twalk",
        "video,Start (s),Duration (ms),type\na,1.5,73500,walk",
        "file,from,to,type,ID\na_ann.json,1.5,75,walk,a",
        "Tier\tBegin Time - ss.msec\tEnd Time - ss.msec\tAnnotation\tFile\nx\t1.5\t75\twalk\ta.eaf",
    ],
)
def test_a_table_as_people_type_it(read, text):
    assert read(text) == WALK


def test_a_table_without_videos_is_about_its_namesake(read):
    assert read("start,end,label\n1.5,75,walk", name="a.mp4.scores.csv") == WALK


def test_a_workbook_with_a_sheet_for_each_recording(tmp_path, notes):
    book = Workbook()
    book.active.append(["video", "label"])
    sheet = book.create_sheet("a")
    sheet.append(["start", "end", "label"])
    sheet.append([1.5, 75, "walk"])
    book.save(tmp_path / "all.xlsx")
    assert read_annotations(tmp_path / "all.xlsx", SPANS, notes) == WALK
    assert "'Sheet'" in notes[0]


def test_one_label_is_merged_and_two_may_overlap(read):
    found = read(HEADER + "a,5,9,walk\na,1,6,walk\na,9,10,walk\na,2,3,talk\na,0,50,Background")
    assert found["day1/a.mp4"].bouts == [Bout(1, 10, "walk"), Bout(2, 3, "talk")]


def test_background_marks_a_recording_as_annotated(read):
    assert read(HEADER + "burrow,,,background") == {"day2/burrow.mp4": Annotated([], [(0, 60)])}


def test_annotated_stretches_bound_the_bouts(read):
    found = read(HEADER + "a,0,10,annotated\na,50,,annotated\na,8,12,walk")
    assert found == {"day1/a.mp4": Annotated([Bout(8, 10, "walk")], [(0, 10), (50, 100)])}


def test_a_little_past_the_end_is_clipped(read, notes):
    assert read(HEADER + "a,90,101,walk")["day1/a.mp4"].bouts == [Bout(90, 100, "walk")]
    assert "line 2" in notes[0]


def test_an_end_that_is_not_known_yet(read):
    found = read(HEADER + "a,90,9000,walk", {"a.mp4": (0, math.inf)})
    assert found == {"a.mp4": Annotated([Bout(90, 9000, "walk")], [(0, math.inf)])}


def test_point_events(read, notes):
    text = HEADER + "a,1.5,75,walk\na,99,99,peck"
    assert read(text) == WALK
    assert "--point-seconds" in notes[0]
    assert read(text, point_seconds=5)["day1/a.mp4"].bouts[1] == Bout(99, 100, "peck")


def test_only_a_column_named_group_is_a_group(read):
    found = read("video,start,end,label,Group,split\na,1,2,x,m1,Training\na,3,4,x,,")["day1/a.mp4"]
    assert (found.group, found.part) == ("m1", "train")
    assert read("video,start,end,label,animal\na,1.5,75,walk,m1") == WALK


@pytest.mark.parametrize(("column", "option"), [("Animal", "subject"), ("Coder", "rater")])
def test_subjects_and_raters_must_be_chosen(read, notes, column, option):
    text = f"video,start,end,label,{column}\na,1.5,75,walk,Ann\na,80,90,walk,Bo\nburrow,1,2,x,Bo"
    with pytest.raises(UserError, match=f"'Ann', 'Bo'. Choose with --{option}"):
        read(text)
    assert read(text, **{option: "ann"}) == WALK
    assert "burrow" in notes[-1]
    for both in ("all", "Ann, Bo"):
        assert len(read(text, **{option: both})["day1/a.mp4"].bouts) == 2
    for wrong in ("Cy", "Ann,Cy"):
        with pytest.raises(UserError, match=f"no such {option}"):
            read(text, **{option: wrong})


def test_a_folder_with_two_files_about_one_recording(tmp_path, notes):
    for rater, end in (("ann", 75), ("bo", 9)):
        (tmp_path / rater).mkdir()
        (tmp_path / rater / "a.csv").write_text(f"start,end,label\n1.5,{end},walk")
    (tmp_path / "README.txt").write_text("Scored in May.")
    (tmp_path / "._a.csv").write_bytes(b"\0")
    with pytest.raises(UserError, match="several times"):
        read_annotations(tmp_path, SPANS, notes)
    assert read_annotations(tmp_path, SPANS, notes, rater="ann") == WALK


@pytest.mark.parametrize("other", ["elsewhere.mp4", "day2/a.mp4", "day3/a.mp4"])
def test_an_absent_video_is_noted(read, notes, other):
    assert read(HEADER + f"day1/a.mp4,1.5,75,walk\n{other},80,90,walk") == WALK
    assert other in notes[0]


def test_a_name_must_fit_one_recording_and_a_recording_one_name(read):
    with pytest.raises(UserError, match="Give the whole path"):
        read(HEADER + "a,1,2,x", {"x/a.mp4": (0, 9), "y/a.mp4": (0, 9)})
    with pytest.raises(UserError, match="both fit"):
        read(HEADER + "x/a.mp4,1,2,x\ny/a.mp4,3,4,x", {"a.mp4": (0, 9)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER, "holds no annotations"),
        ("a.mp4,1,2,walk", "no header"),
        ("video,label\na,walk", "no column start or end"),
        ("video,start_frame,end_frame,label\na,1,2,walk", "frame rate"),
        (HEADER + "a,5,2,walk", "line 2.*before its start"),
        (HEADER + "a,5,,walk", "line 2.*has no end"),
        (HEADER + "a,1,2,", "line 2 has no label"),
        (HEADER + "a,25,2500,walk", "line 2.*frames or milliseconds"),
        (HEADER + "a,1,2,sit down\na,3,4,Sit_down", "line 3.*differ only"),
        (HEADER + "a,1,2,walk\na,3,4,walk.", "line 3.*differ only"),
        ("video,start,end,label,rater\na,1,2,x,Ann\na,1,2,x,Bo\na,3,4,x,", "line 4 has no rater"),
        (HEADER + "a,0,10,annotated\na,20,30,walk", "line 3.*outside"),
        (HEADER + "a,1,1,peck", "only point events"),
        (HEADER + "z,1,2,walk", "none of the recordings"),
        (HEADER + "a,1,2,walk\nburow,1,2,walk", "line 3.*day2/burrow.mp4"),
        (HEADER + "burrow,1,2,walk\nburow,3,4,walk", "line 3.*day2/burrow.mp4"),
        ("video,start,end,label,group\na,1,2,x,m1\na,3,4,x,m2", "line 3.*two groups"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_torch_is_not_imported():
    code = "import sys, tbrnet.features.dataset.annotations; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
