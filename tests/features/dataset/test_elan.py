import pytest

from tbrnet.features.dataset.annotations import Bout, read_annotations
from tbrnet.features.runtime.errors import UserError

SPANS = {"my film.mp4": (0.0, 60.0), "side.mp4": (0.0, 60.0)}
FILM = '<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/lab/my%20film.mov" MIME_TYPE="video/mp4" {}/>'
SLOTS = {"t1": 1000, "t2": None, "t3": None, "t4": 4000, "t5": 9000}


def aligned(key, first, second, text):
    return "ALIGNABLE", f'TIME_SLOT_REF1="{first}" TIME_SLOT_REF2="{second}"', key, text


def reference(key, parent, text, previous=""):
    after = f'PREVIOUS_ANNOTATION="{previous}"' if previous else ""
    return "REF", f'ANNOTATION_REF="{parent}" {after}', key, text


@pytest.fixture
def read(tmp_path):
    def read(tiers, media=None, name="scores.eaf", **options):
        media = FILM.format("") if media is None else media
        text = f"<ANNOTATION_DOCUMENT><HEADER>{media}</HEADER><TIME_ORDER>"
        for slot, time in SLOTS.items():
            value = f'TIME_VALUE="{time}"' if time else ""
            text += f'<TIME_SLOT TIME_SLOT_ID="{slot}" {value}/>'
        text += "</TIME_ORDER>"
        for tier, annotations in tiers.items():
            text += f'<TIER TIER_ID="{tier}">'
            for kind, link, key, label in annotations:
                text += (
                    f'<ANNOTATION><{kind}_ANNOTATION ANNOTATION_ID="{key}" {link}>'
                    f"<ANNOTATION_VALUE>{label}</ANNOTATION_VALUE></{kind}_ANNOTATION></ANNOTATION>"
                )
            text += "</TIER>"
        (tmp_path / name).write_text(text + "</ANNOTATION_DOCUMENT>")
        return read_annotations(tmp_path / name, SPANS, [], **options)

    return read


TIERS = {
    "kinds": [reference("k2", "g", "high", previous="k1"), reference("k1", "g", "low")],
    "phases": [aligned(f"p{n}", f"t{n}", f"t{n + 1}", text) for n, text in enumerate("xyz", 1)],
    "gestures": [aligned("g", "t1", "t4", "wave")],
    "sitting": [aligned("s", "t4", "t5", "")],
}
ONE = {"gestures": TIERS["gestures"], "unused": []}


@pytest.mark.parametrize(
    ("tier", "bouts"),
    [
        ("gestures", [Bout(1, 4, "wave")]),
        ("phases", [Bout(1, 2, "x"), Bout(2, 3, "y"), Bout(3, 4, "z")]),
        ("kinds", [Bout(1, 2.5, "low"), Bout(2.5, 4, "high")]),
        ("gestures,sitting", [Bout(1, 4, "wave"), Bout(4, 9, "sitting")]),
    ],
)
def test_each_kind_of_tier(read, tier, bouts):
    assert read(TIERS, tier=tier)["my film.mp4"].bouts == bouts


def test_several_tiers_must_be_chosen_from(read):
    with pytest.raises(UserError, match=r"'gestures', 'kinds'.*--tier"):
        read(TIERS)


def test_the_time_origin_is_that_of_the_recording_that_is_here(read):
    media = '<MEDIA_DESCRIPTOR MEDIA_URL="file:///other.mp4"/>' + FILM.format('TIME_ORIGIN="500"')
    assert read(ONE, media)["my film.mp4"].bouts == [Bout(1.5, 4.5, "wave")]


def test_a_file_without_media_is_about_its_namesake(read):
    assert list(read(ONE, "", name="side.eaf")) == ["side.mp4"]


def test_a_tier_of_annotated_stretches(read):
    found = read(ONE | {"annotated": [aligned("a", "t1", "t5", "")]})
    assert found["my film.mp4"].stretches == [(1, 9)]


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ([aligned("a", "t2", "t3", "wave")], "annotation a: it has no times"),
        ([aligned("a", "t1", "t2", "x"), aligned("b", "t2", "t2", "x")], "no times"),
        ([aligned("a", "t1", "t4", "wave"), aligned("b", "t4", "t5", "")], "no text, at 4 s"),
        ([aligned("a", "t1", "t4", "<")], "not whole XML"),
    ],
)
def test_mistakes_are_named(read, annotations, message):
    with pytest.raises(UserError, match=message):
        read({"gestures": annotations})
