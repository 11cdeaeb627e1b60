import io
import math

import pandas as pd
import pytest

from tbrnet.features.dataset.annotations import Bout, read_annotations
from tbrnet.features.dataset.boris import boris_workbook
from tbrnet.features.runtime.errors import UserError

SPANS = {"a.mp4": (0.0, 60.0), "b.mp4": (0.0, 40.0)}
NEW = "Observation id,Source,Time offset (s),Media duration (s),Subject,Behavior,Behavior type,"
AGGREGATED, TABULAR = NEW + "Start (s),Stop (s)\n", NEW + "Time\n"
OLD_AGGREGATED = "Observation id,Media file,Total length,Subject,Behavior,Start (s),Stop (s)\n"
OLD_TABULAR = (
    "Observation id,one\n\nPlayer #1,a.mp4\n\nTime offset (s),{offset}\n\n"
    "Time,Media file path,Total length,FPS,Subject,Behavior,Status\n"
)


@pytest.fixture
def read(tmp_path):
    def read(text, spans=SPANS, **options):
        (tmp_path / "export.csv").write_text(text)
        found = read_annotations(tmp_path / "export.csv", spans, [], **options)
        assert not any(own.group for own in found.values())
        return {name: own.bouts for name, own in found.items()}

    return read


@pytest.mark.parametrize(
    "text",
    [
        AGGREGATED + "one,player #1:C:/lab/a.mp4,0,60.000,m1,dig,STATE,1.500,4.000",
        AGGREGATED + "one,player #1:a.mp4|player #2:b.mp4,10,60.000|40.000,m1,dig,STATE,11.5,14",
        TABULAR
        + "one,player #1:a.mp4,-2,60,,dig,START,-0.5\none,player #1:a.mp4,-2,60,,dig,STOP,2",
        OLD_AGGREGATED + "one,a.mp4,60.000,No focal subject,dig,1.500,4.000",
        OLD_TABULAR.format(offset=100) + "104,a.mp4,60,25,,dig,STOP\n101.5,a.mp4,60,25,,dig,START",
    ],
)
def test_each_export_is_read_on_the_players_clock(read, text):
    assert read(text) == {"a.mp4": [Bout(1.5, 4, "dig")]}


@pytest.mark.parametrize(
    "text",
    [
        AGGREGATED
        + "one,player #1:a.mp4;b.mp4,0,60.000;40.000,,dig,STATE,55,62\n"
        + "one,player #1:a.mp4;b.mp4,0,60.000;40.000,,eat,STATE,70,80",
        OLD_AGGREGATED + "one,b.mp4,100,,eat,70,80\none,a.mp4,100,,dig,55,62",
    ],
)
def test_files_in_sequence(read, text):
    assert read(text) == {
        "a.mp4": [Bout(55, 60, "dig")],
        "b.mp4": [Bout(0, 2, "dig"), Bout(10, 20, "eat")],
    }
    assert read(text, dict.fromkeys(SPANS, (0, math.inf)))


@pytest.mark.parametrize(
    "rows", ["one,a.mp4,100,,dig,45,50", "one,a.mp4,130,,dig,1,2\none,b.mp4,130,,dig,95,99"]
)
def test_an_old_sequence_with_a_file_unaccounted_for_is_refused(read, rows):
    with pytest.raises(UserError, match="BORIS 8"):
        read(OLD_AGGREGATED + rows)


def test_two_observations_of_one_file_are_two_raters(read):
    text = OLD_AGGREGATED + "a_ann,a,60,,dig,1,2\na_bo,a,60,,dig,3,4\nb_bo,b,40,,dig,5,6"
    with pytest.raises(UserError, match=r"'a_ann', 'a_bo'.*--rater"):
        read(text)
    for rater in ("ann", "a_ann"):
        assert read(text, rater=rater) == {
            "a.mp4": [Bout(1, 2, "dig")],
            "b.mp4": [Bout(5, 6, "dig")],
        }


def test_each_subject_has_its_own_starts_and_stops(read):
    rows = [(1, "m1", "START"), (2, "m2", "START"), (3, "m1", "STOP"), (4, "m2", "STOP")]
    text = OLD_TABULAR.format(offset=0) + "".join(f"{t},a,60,25,{s},dig,{x}\n" for t, s, x in rows)
    with pytest.raises(UserError, match="--subject"):
        read(text)
    assert read(text, subject="m2") == {"a.mp4": [Bout(2, 4, "dig")]}
    assert read(text, subject="all") == {"a.mp4": [Bout(1, 4, "dig")]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("one,a.mp4,0,60,,dig,START,1", "line 2: 'dig' has no STOP"),
        ("one,a.mp4,0,60,,dig,STOP,1", "line 2: 'dig' has no START"),
        ("one,a.mp4,0,60,,dig,POINT,1", "--point-seconds"),
        ("one,a.mp4,0,60,,dig,POINT,NA", "line 2: time is 'NA'"),
        ("one,NA,0,NA,,dig,POINT,1", "live observation"),
    ],
)
def test_mistakes_are_named(read, row, message):
    with pytest.raises(UserError, match=message):
        read(TABULAR + row)


def test_the_workbook_switches_each_code_on_and_off(tmp_path):
    bouts = [Bout(1, 2, "=1+1"), Bout(2, 3, "=1+1"), Bout(3, 4.5, "dig"), Bout(5, 6, "background")]
    data = boris_workbook(bouts)
    table = pd.read_excel(io.BytesIO(data))
    assert list(table) == ["time", "subject", "code", "modifier", "comment"]
    assert list(table["time"]) == [1, 3, 3, 4.5]
    assert list(table["code"]) == ["=1+1", "=1+1", "dig", "dig"]
    (tmp_path / "a.boris.xlsx").write_bytes(data)
    found = read_annotations(tmp_path / "a.boris.xlsx", SPANS, [])
    assert found["a.mp4"].bouts == [Bout(1, 3, "=1+1"), Bout(3, 4.5, "dig")]
