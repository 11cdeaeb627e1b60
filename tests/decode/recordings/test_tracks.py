import numpy as np
import pytest
import torch

from tbrnet.decode.recordings.sequences import Segments
from tbrnet.decode.recordings.tracks import Tracks
from tbrnet.features.dataset.events import Bout
from tbrnet.features.protocol.recording_plan import Stretch

NAMES = ["sit", "talk", "walk"]
#: Talking overlaps both others. They overlap each other only by a slip.
STRETCH = Stretch(None, 0, 20, [Bout(0, 8.1, "walk"), Bout(6, 11, "talk"), Bout(8, 16, "sit")])


def test_only_behaviours_that_overlap_get_a_track_of_their_own():
    tracks = Tracks.of(NAMES, [STRETCH])
    assert tracks.numbers == [0, 1, 0]
    probabilities = tracks.log_softmax(torch.randn(4, tracks.outputs)).exp()
    torch.testing.assert_close(tracks.with_background(probabilities[:, :3]), probabilities)


def test_targets_turn_back_into_their_bouts():
    tracks, edges = Tracks.of(NAMES, [STRETCH]), np.arange(21.0)
    targets = Segments(torch.zeros(20, 1), edges).targets(STRETCH, tracks)
    assert targets[8].tolist() == pytest.approx([1, 1, 0.1, 0, 0])
    found = [(x.start, x.end, x.label) for x in tracks.intervals(targets[:, :3], edges)]
    assert found == [(0, 8, "walk"), (6, 11, "talk"), (8, 16, "sit"), (16, 20, "background")]
