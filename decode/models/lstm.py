"""TBRNet's decoder. The rows of the paper's Table 4 are parameters of one module."""

import torch
from torch import Tensor, nn

from tbrnet.decode.settings import DecoderTraining


class Attention(nn.Module):
    def __init__(self, width: int, bounded: bool) -> None:
        super().__init__()
        self.score, self.bounded = nn.Linear(width, 1), bounded

    def scores(self, states: Tensor) -> Tensor:
        score: Tensor = self.score(states)
        return score.tanh() if self.bounded else score  # equation 20

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Pool (video, segment, width) over segments, and return the weights too."""
        weights = self.scores(states).softmax(dim=1)  # equation 21
        return (weights * states).sum(dim=1), weights.squeeze(2)  # equation 19


class Dropout(nn.Module):
    """Dropout with its own random stream, so that decoders can train side by side in threads."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.random = torch.Generator().manual_seed(int(torch.randint(2**31, (), device="cpu")))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return x
        kept = torch.rand(x.shape, generator=self.random).to(x.device) >= self.rate
        return x * kept / (1 - self.rate)


class Decoder(nn.Module):
    def __init__(self, name: str, width: int, classes: int, hidden: int, dropout: float) -> None:
        super().__init__()
        words = name.split("-")
        self.reverse, both_ways = "reverse" in words, "bilstm" in words
        directions = 2 if both_ways else 1
        out = width if name == "mean" else directions * hidden
        self.context = self.attention = self.summary = None
        if name != "mean":  # equations 16 to 18
            self.context = nn.LSTM(width, hidden, batch_first=True, bidirectional=both_ways)
        if "attention" in words:
            self.attention = Attention(out, bounded="unbounded" not in words)
        if "shortcut" in words:
            self.to_input = nn.Identity() if out == width else nn.Linear(out, width, bias=False)
            self.summary, out = nn.LSTM(width, hidden, batch_first=True), hidden
        self.dropout, self.classify = Dropout(dropout), nn.Linear(out, classes)
        self.drops_states = False  # as the paper does, in place of the classifier's input

    def forward(self, x: Tensor) -> Tensor:
        return self.explain(x)[0]

    def explain(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return (video, class) logits for (video, segment, width), and the attention."""
        weights = None
        if self.context is None:
            pooled = x.mean(dim=1)
        else:
            states, (last, _) = self.context(x.flip(1) if self.reverse else x)
            pooled = last.transpose(0, 1).flatten(1)
            if self.drops_states:
                states, pooled = self.dropout(states), self.dropout(pooled)
            if self.attention is not None:
                pooled, weights = self.attention(states)
        if self.summary is not None:
            pooled = self.summary(x + self.to_input(pooled)[:, None])[1][0][0]  # the shortcut
        return self.classify(pooled if self.drops_states else self.dropout(pooled)), weights

    @torch.no_grad()
    def start_as_running_mean(self) -> None:
        """Open the forget gates and narrow the input gates, so that every segment counts."""
        for name, bias in self.named_parameters():
            if "bias_ih" in name:
                input_gate, forget_gate, _, _ = bias.chunk(4)
                input_gate -= 2
                forget_gate += 4


def build_lstm(settings: DecoderTraining, width: int, classes: int) -> nn.Module:
    assert settings.hidden is not None and settings.dropout is not None
    decoder = Decoder(settings.decoder, width, classes, settings.hidden, settings.dropout)
    if settings.preset == "paper":
        decoder.drops_states = True
    else:
        decoder.start_as_running_mean()
    return decoder
