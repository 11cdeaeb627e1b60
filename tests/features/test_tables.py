import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbrnet import UserError, read_csv
from tbrnet.features import tables
from tbrnet.features.dataset.listing import list_videos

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
        ("path,label,class\nc.mp4,x,y\n", "two columns"),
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


def test_a_list_past_the_limit_is_refused(listed, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    with pytest.raises(UserError, match="past the limit"):
        listed("path\n" + "c.mp4\n" * 4)


@given(st.text("=+-@' \t\r\n\",a1", min_size=1))
def test_names_stay_text_and_read_back(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    tables.write_csv(path, ["name", "number"], [[name, -1]])
    assert read_csv(path) == [{"name": name, "number": "-1"}]
    assert not tables.escape(name).lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
