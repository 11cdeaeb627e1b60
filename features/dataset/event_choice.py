"""Choosing among the tiers, raters and subjects that annotation files hold."""

from collections.abc import Collection, Sequence

from tbrnet.features.dataset.events import Event, tidy
from tbrnet.features.dataset.parts import words_of
from tbrnet.features.runtime.errors import UserError, some

ALL = "all"

type Recordings = dict[str, list[Event]]


def choose_events(
    recordings: Recordings,
    notes: list[str],
    *,
    tier: str | None,
    rater: str | None,
    subject: str | None,
) -> Recordings:
    """Keep what was chosen, and refuse a recording for which a choice is still to be made."""
    before = list(recordings)
    every = [event for events in recordings.values() for event in events]
    raters = {event.rater.casefold() for event in every}
    choices = {"tier": tier, "rater": rater, "subject": subject}
    named, passes = dict(choices), None
    if rater is not None and rater != ALL and not _names(rater) & raters:
        if not any(_is_by(event, rater) for event in every):
            known = dict.fromkeys(e.rater or e.observation or e.file for e in every)
            raise _unknown("rater", rater, known)
        named["rater"], passes = None, rater
    for field, choice in named.items():
        if choice is not None:
            recordings = _keep(recordings, every, field, choice)
    for name in recordings:
        if passes is not None:
            recordings[name] = _one_pass(name, recordings[name], passes)
        for field, choice in named.items():
            if choice is None:
                _refuse_several(name, recordings[name], field)
        if rater != ALL and len({event.rater for event in recordings[name]} - {""}) < 2:
            recordings[name] = _one_pass(name, recordings[name], None)
    if lost := [name for name in before if name not in recordings]:
        chosen = " ".join(f"--{field} {choice}" for field, choice in choices.items() if choice)
        notes.append(f"With {chosen}, these recordings have no annotations: {some(lost, 9)}.")
    return recordings


def _names(choice: str) -> set[str]:
    """Return the names in `a, b`. One name may hold a comma itself."""
    return {tidy(name).casefold() for name in (choice, *choice.split(","))} - {""}


def _unknown(field: str, name: str, known: Collection[str]) -> UserError:
    remedy = f"Choose from {some(map(repr, known), 12)}." if known else f"Leave out --{field}."
    return UserError(f"--{field} {name}: the annotations have no such {field}. {remedy}")


def _keep(recordings: Recordings, every: Sequence[Event], field: str, choice: str) -> Recordings:
    """Keep the events with a chosen value of `field`, and those with none."""
    known = dict.fromkeys(getattr(event, field) for event in every)
    known.pop("", None)
    folded = {name.casefold() for name in known}
    if choice == ALL and ALL not in folded:
        return recordings
    if tidy(choice).casefold() not in folded:
        for name in choice.split(","):
            if tidy(name).casefold() not in folded:
                raise _unknown(field, name.strip(), known)
    wanted = _names(choice)
    kept = {}
    for name, events in recordings.items():
        values = {getattr(event, field).casefold() for event in events} - {""}
        if not values or values & wanted:
            kept[name] = [e for e in events if getattr(e, field).casefold() in {"", *wanted}]
    return kept


def _refuse_several(recording: str, events: Sequence[Event], field: str) -> None:
    firsts = {getattr(event, field).casefold(): event for event in reversed(events)}
    firsts.pop("", None)
    if len(firsts) > 1:
        names = sorted(repr(getattr(event, field)) for event in firsts.values())
        raise UserError(
            f"{next(iter(firsts.values())).where}: {recording} has several {field}s: "
            f"{some(names, 12)}. Choose with --{field} NAME, or pool them with --{field} {ALL}."
        )


def _is_by(event: Event, rater: str, loosely: bool = True) -> bool:
    """Tell whether `rater` names the event's observation or file, or words of those."""
    names = _names(rater)
    if names & {text.casefold() for text in (event.observation, event.file)}:
        return True
    words = f" {' '.join(words_of(event.observation))} | {' '.join(words_of(event.file))} "
    return loosely and any(f" {' '.join(words_of(n))} " in words for n in names if words_of(n))


def _one_pass(recording: str, events: list[Event], rater: str | None) -> list[Event]:
    """Two observations or files of one subject in one recording are two raters."""

    def passes(own: Sequence[Event]) -> list[Event]:
        return list({(event.file, event.observation): event for event in reversed(own)}.values())

    def rivals(own: Sequence[Event]) -> list[Event]:
        behaviours = [event for event in own if event.is_behaviour]
        for subject in dict.fromkeys(event.subject for event in behaviours):
            if len(found := passes([e for e in behaviours if e.subject == subject])) > 1:
                return found
        return []

    if not (found := rivals(events)):
        return events
    for loosely in (False, True) if rater is not None else ():
        others = {(e.file, e.observation) for e in found if not _is_by(e, rater or "", loosely)}
        kept = [event for event in events if (event.file, event.observation) not in others]
        if len(others) < len(found) and not rivals(kept):
            return kept
    are_named = len({event.observation for event in found}) == len(found)
    names = sorted(repr((are_named and event.observation) or event.file) for event in found)
    raise UserError(
        f"{found[0].where}: {recording} was annotated several times: {some(names, 12)}. Choose "
        f"with --rater NAME, or a word that only the right ones have, or pool with --rater {ALL}."
    )
