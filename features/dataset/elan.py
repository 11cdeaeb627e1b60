"""ELAN's .eaf files."""

import posixpath
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tbrnet.features.dataset.events import ANNOTATED, Event, tidy
from tbrnet.features.dataset.recording_names import RecordingNames, plain_path
from tbrnet.features.dataset.tables import read_lines
from tbrnet.features.runtime.errors import UserError

type Times = dict[str, tuple[float, float]]  # milliseconds, by annotation


def elan_events(path: Path, file: str, names: RecordingNames, notes: list[str]) -> list[Event]:
    """Read every tier. One whose annotations have no text is a behaviour of its own name."""
    try:
        document = ElementTree.fromstring("".join(read_lines(path)))
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not whole XML: {error}. Save it again from ELAN.") from None
    header = document.find("HEADER")
    if document.tag != "ANNOTATION_DOCUMENT" or header is None:
        raise UserError(f"{path} is not an ELAN file. Save it again from ELAN.")
    if (unit := header.get("TIME_UNITS", "milliseconds")) != "milliseconds":
        raise UserError(f"{path} counts {unit}, not milliseconds. Save it again from ELAN.")
    video, origin = _media(path, file, header, names, notes)
    times = _aligned(path, document)
    _add_references(document, times)

    events = []
    for tier in document.iter("TIER"):
        name = tidy(tier.get("TIER_ID", ""))
        texts = {
            own.get("ANNOTATION_ID", ""): tidy(own.findtext("ANNOTATION_VALUE", ""))
            for own in tier.iterfind("ANNOTATION/*")
        }
        is_named = name.casefold() == ANNOTATED or not any(texts.values())
        for key, text in texts.items():
            start, end = ((time + origin) / 1000 for time in times.get(key, (0, 0)))
            event = Event(
                where=f"{path}, tier {name!r}, annotation {key}",
                video=video,
                start=start,
                end=end,
                label=name if is_named else text,
                subject=tidy(tier.get("PARTICIPANT", "")),
                rater=tidy(tier.get("ANNOTATOR", "")),
                tier="" if name.casefold() == ANNOTATED else name,
            )
            if key not in times:
                event = replace(event, fault="it has no times. Align it in ELAN, or remove it.")
            elif not event.label:
                fault = (
                    f"it has no text, at {start:g} s. Write a label or background, or remove it."
                )
                event = replace(event, fault=fault)
            events.append(event)
    return events


def _milliseconds(path: Path, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UserError(f"{path} has the time {text!r}. Save it again from ELAN.") from None


def _media(
    path: Path, file: str, header: Element, names: RecordingNames, notes: list[str]
) -> tuple[str, int]:
    """Return the video, and the millisecond of it at which ELAN's clock starts."""
    videos, sounds = [], []
    for media in header.iter("MEDIA_DESCRIPTOR"):
        url = media.get("MEDIA_URL") or media.get("RELATIVE_MEDIA_URL", "")
        origin = _milliseconds(path, media.get("TIME_ORIGIN", "0"))
        if media.get("MIME_TYPE", "").startswith("audio"):
            sounds.append((posixpath.splitext(plain_path(url))[0], origin))
            continue
        # ELAN doesn't always escape a URL, so a name's own %20 may be just that.
        literal = url.removeprefix("file:")
        videos.append((literal if "%" in url and names.find(literal, str(path)) else url, origin))
    linked = videos or sounds
    found = [(name, origin) for name, origin in linked if names.find(name, str(path))]
    if len(found) > 1:
        notes.append(f"{path} links several recordings. Only the first, {found[0][0]}, is used.")
    if found:
        return found[0]
    own = names.for_file(file, str(path))
    if not linked:
        return own, 0
    if names.find(own, str(path)) and len({origin for _, origin in linked}) == 1:
        notes.append(f"{path} links {linked[0][0]}, which isn't here, so it is taken for {own}.")
        return own, linked[0][1]
    return linked[0]


def _aligned(path: Path, document: Element) -> Times:
    """Slots without a time share evenly what lies between their neighbours, as ELAN shows them."""
    slots: dict[str, float] = {
        slot.get("TIME_SLOT_ID", ""): _milliseconds(path, text)
        for slot in document.iter("TIME_SLOT")
        if (text := slot.get("TIME_VALUE"))
    }
    ends: dict[str, tuple[str, str]] = {}
    tiers = []
    for tier in document.iter("TIER"):
        own = {
            a.get("ANNOTATION_ID", ""): (a.get("TIME_SLOT_REF1", ""), a.get("TIME_SLOT_REF2", ""))
            for a in tier.iter("ALIGNABLE_ANNOTATION")
        }
        ends |= own
        tiers.append(dict(own.values()))
    known = 0
    while known < len(slots):  # a tier may come before the parent that gives it times
        known = len(slots)
        for following in tiers:
            for first in [slot for slot in following if slot in slots]:
                chain = [following[first]]
                while chain[-1] not in slots and chain[-1] in following:
                    chain.append(following.pop(chain[-1]))
                if chain[-1] in slots:
                    step = (slots[chain[-1]] - slots[first]) / len(chain)
                    slots |= {s: slots[first] + n * step for n, s in enumerate(chain[:-1], 1)}
    return {key: (slots[a], slots[b]) for key, (a, b) in ends.items() if a in slots and b in slots}


def _add_references(document: Element, times: Times) -> None:
    """Give an annotation of a reference tier its parent's time, or an even share of it."""
    families: dict[tuple[Element, str], list[Element]] = {}
    for tier in document.iter("TIER"):
        for child in tier.iter("REF_ANNOTATION"):
            families.setdefault((tier, child.get("ANNOTATION_REF", "")), []).append(child)
    while ready := [key for key in families if key[1] in times]:
        for key in ready:
            children, (start, end) = families.pop(key), times[key[1]]
            after = {c.get("PREVIOUS_ANNOTATION", ""): c.get("ANNOTATION_ID", "") for c in children}
            step, name = (end - start) / len(children), ""
            for place in range(len(children)):
                if name not in after:
                    break
                name = after[name]
                times[name] = start + place * step, start + (place + 1) * step
