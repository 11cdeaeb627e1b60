from dataclasses import replace
from datetime import time, timedelta

import openpyxl
import pytest

from tbrnet import UserError
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.matching import apply_labels, apply_splits

CLEAN = [("a b/é.mp4", "007"), ("c.mp4", "NA")]


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "a b").mkdir()
    for name, _ in CLEAN:
        (tmp_path / name).touch()

    def read(text):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return list_videos(tmp_path / "list.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na b/é.mp4,007\nc.mp4,NA\n",
        "\ufeffpath,label\r\na b/é.mp4,007\r\nc.mp4,NA",
        "path,label\ra b/é.mp4,007\rc.mp4,NA\r",
        "Path;LABEL;\na b/é.mp4;007;\n;;\nc.mp4;NA;\n",
        "label\tpath\n007\ta b/e\u0301.mp4\nNA\t./c.mp4\n",
        'My videos\n\n path , label \n"a b\\é.mp4", "007"\n\n C.MP4 , NA \n',
        "sep=;\npath;label\na b/é.mp4;007\nc.mp4;NA\nc.mp4;NA\n",
        "a b/é.mp4 007\r\nc.mp4 NA\r\n",
        "a b/é.mp4 007\nc.mp4 NA\nTotal 2\n",
        "path,label\na b/é.mp4,007\nSubtotal,1\nc.mp4,NA\n\nTotal (2 videos),\n",
        "no,path,label,size\n1,a b/é.mp4,007,3\n2,c.mp4,NA,4\nTOTAL,2,,7\n",
        "```csv\npath,label\na b/é.mp4,007\nc.mp4,NA\n```\n",
        "path,label,size\na b/é.mp4,007,3\nc.mp4,NA,4\n,,7\n",
        "Video File,Behaviour\na b/é.mp4,007\nc.mp4,NA\n",
        "video,class,path,label\nx,y,a b/é.mp4,007\nx,y,c.mp4,NA\n",
        "name,file,class_id,class_name,set\nx,a b/é.mp4,1,007,1\ny,c.mp4,2,NA,2\n",
    ],
)
def test_lists_as_people_save_them(listed, text):
    assert [(video.name, video.label) for video in listed(text)] == CLEAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\nc.mp4,x\nc.mp4,y\n", "c.mp4 is listed with two labels"),
        ("path,split\nc.mp4,train\nc.mp4,test\n", "c.mp4 is listed with two splits"),
        ("path,split\nc.mp4,later\n", "later"),
        ("path,label\nc.mp4,Run\na b/é.mp4,run\n", "letter case"),
        ("path,label\nc.mp4,x,y\n", "line 2 has more cells"),
        ("path,label,Label\nc.mp4,x,y\n", "two columns"),
        ("path,subject,actor\nc.mp4,x,y\n", "'subject' and 'actor'"),
        ("path,start,Fin\nc.mp4,1,2\n", "no end, beside 'Fin'"),
        ("path,start,duration\nc.mp4,1,2\n", "no end, beside 'duration'"),
        ("path,start,\nc.mp4,1,2\n", "no end, beside column 3"),
        ("path,Anfang,end\nc.mp4,1,2\n", "no start, beside 'Anfang'"),
        ("path,start_frame,end_frame\nc.mp4,1,2\n", "'start_frame' does not count seconds"),
        ("path,First frame,Last frame\nc.mp4,1,2\n", "does not count seconds"),
        ("path,start (samples),end (samples)\nc.mp4,1,2\n", "does not count seconds"),
        ("path,start (%),end (%)\nc.mp4,1,2\n", "does not count seconds"),
        ("path,start (min),end (min)\nc.mp4,1:30,2:00\n", "two ways"),
        ("path,label\nc.mp4,x\n,y\n", "line 3 has no path"),
        ("path;start_ms;end_ms\nc.mp4;0;2.880\n", "thousands"),
        ("c.mp4 0 2\n", "several labels"),
        ("c.mp4,x\n", "no header"),
        ("path,start,end\nc.mp4,5,3\n", "not after its start"),
        ('path,start\nc.mp4,"1,234"\n', "thousands"),
        ("path,label\nc.mp4,x\n".encode("utf-16"), "not UTF-8"),
        ("path,label\n", "lists no video"),
    ],
)
def test_ambiguous_lists_name_their_cause(listed, text, cause):
    with pytest.raises(UserError, match=cause):
        listed(text)


def test_cuts_are_named_by_their_times(listed):
    names = [video.name for video in listed("path;start;end\nc.mp4;1,5;0:01:15\nc.mp4;80;\n")]
    assert names == ["c.mp4#1.5-75", "c.mp4#80-"]


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("Start (s),Stop (s)", "1.5,90"),
        ("time_start,time_end", "1.5 s,90s"),
        ("startTime,endTime", "1.5,1:30"),
        ("starttime,endtime", "1.5,90"),
        ("onset,offset", "1.5,90"),
        ("From,To", "1.5,90"),
        ("start [sec],end in seconds", "1.5,90"),
        ("Start (mm:ss),End (h:mm:ss)", "0:01.5,0:01:30"),
        ("start_ms,End (milliseconds)", "1500,90000"),
        ("Begin Time - ss.msec,End Time - msec", "1.5,90000"),
        ("start (min),end (min)", "0.025,1.5"),
        ("start_frame,stop_frame,start_timestamp,stop_timestamp", "7,9,00:00:01.50,00:01:30.00"),
        ("Start (ms),start,Stop (s),end", "7,1.5,9,90"),
    ],
)
def test_times_under_the_headings_that_people_use(listed, headings, cells):
    (video,) = listed(f"path,{headings}\nc.mp4,{cells}\n")
    assert (video.start, video.end) == (1.5, 90)


def test_columns_that_only_sound_like_times_cut_nothing(listed):
    assert listed("path,offset,start date,weekend\nc.mp4,3,May,no\n")[0].name == "c.mp4"


@pytest.mark.parametrize("heading", ["subject", "Participant ID", "person", "animal_id"])
def test_the_subject_is_the_group_unless_one_is_named(listed, heading):
    assert listed(f"path,{heading}\nc.mp4,ann\n")[0].group == "ann"
    assert listed(f"path,{heading},Group\nc.mp4,ann,twins\n")[0].group == "twins"


def test_eval_is_the_test_unless_there_is_one(listed):
    for other, parts in (("Train", ["train", "test"]), ("test", ["test", "val"])):
        videos = listed(f"path,subset\na b/é.mp4,{other}\nc.mp4,eval\n")
        assert [video.part for video in videos] == parts


def test_a_clip_may_be_named_total(listed, tmp_path):
    (tmp_path / "total").mkdir()
    assert [video.name for video in listed("path\nc.mp4\ntotal\n")] == ["c.mp4", "total"]


def test_several_labels_for_a_folder(listed, tmp_path):
    (tmp_path / "take 1").mkdir()
    (video,) = listed("take 1 12 0\n")
    assert (video.name, video.label) == ("take 1", "0")
    with pytest.raises(UserError, match="line 1 gives a video several labels"):
        listed("take 1 12 0 2\n")
    with pytest.raises(UserError, match="line 1 gives a video several labels"):
        apply_labels([video], tmp_path / "list.csv", [])


def workbook(folder, prepare=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    prepare(book)
    book.save(folder / "list.xlsx")
    return folder / "list.xlsx"


@pytest.mark.usefixtures("listed")
def test_a_workbook_as_people_keep_it(tmp_path):
    def prepare(book):
        book["old"].sheet_state = "hidden"
        book["clips"].merge_cells("B4:B5")
        book["clips"]["C6"].number_format = "000"

    clips = [
        ["My study"],
        [],
        [None, "File", "Label", "Start", "Stop", "Subject", "Split"],
        [None, "c.mp4", 1, time(0, 0, 1, 500_000), timedelta(minutes=61), 3.0, "train"],
        [None, None, "NA", 0.1 + 0.2, "0:02", 3, "train"],
        [None, "a b/é.mp4", 7, None, None, 4, "test"],
        [None, "Total", None, None, 9],
    ]
    path = workbook(tmp_path, prepare, notes=[["By Ann"]], clips=clips, old=clips[:4])
    videos = list_videos(path)
    assert [(v.name, v.label, v.group) for v in videos] == [
        ("a b/é.mp4", "007", "4"),
        ("c.mp4#0.3-2", "NA", "3"),
        ("c.mp4#1.5-3660", "1", "3"),
    ]
    bare = [replace(video, label="", group="") for video in videos]
    assert apply_labels(bare, path, []) == videos
    assert apply_splits(bare, path, [])[1] == {1: ["test", "train", "train"]}


@pytest.mark.usefixtures("listed")
def test_several_sheets_are_splits_or_a_question(tmp_path):
    first, second = ([["path"], [name]] for name, _ in CLEAN)
    videos = list_videos(workbook(tmp_path, Train=first, Test=second))
    assert [video.part for video in videos] == ["train", "test"]
    with pytest.raises(UserError, match="several sheets: 'May', 'June'"):
        list_videos(workbook(tmp_path, May=first, June=second))


@pytest.mark.usefixtures("listed")
def test_faulty_workbooks_name_their_cause(tmp_path):
    def as_typed(book):
        book["a"]["B2"].number_format = "h:mm"

    with pytest.raises(UserError, match=r"sheet 'a', row 2.*hours and minutes"):
        list_videos(workbook(tmp_path, as_typed, a=[["path", "start"], ["c.mp4", time(1, 15)]]))
    with pytest.raises(UserError, match="No sheet"):
        list_videos(path := workbook(tmp_path, a=[["c.mp4", "x"]]))
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(UserError, match="damaged"):
        list_videos(path)


def test_a_list_past_the_limit_is_refused(listed, monkeypatch):
    monkeypatch.setattr("tbrnet.features.dataset.tables.MAX_ROWS", 3)
    with pytest.raises(UserError, match="past the limit"):
        listed("path\n" + "c.mp4\n" * 4)
