import torch

from tbrnet.decode.data.table import Table
from tbrnet.decode.models.familiarity import Familiarity


def test_other_scenes_are_unfamiliar_and_new_videos_of_the_same_are_not():
    scenes = torch.randn(20, 3000)

    def videos(first):
        return scenes[torch.randint(first, first + 10, (200,))] + torch.randn(200, 3000)

    train, val = (Table([videos(0)], torch.zeros(200)) for _ in range(2))
    judge = Familiarity.fit(train, val, [3000])
    assert 0 < (judge(videos(0)) > 1).float().mean() < 0.08
    assert (judge(videos(10)) > 1).all()
    train.close()
    val.close()
